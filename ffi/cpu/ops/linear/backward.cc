// The input's gradient of linear and expert_linear: the cotangent times the weight, in float32
// unless the caller lets it be rounded.
// A task takes a batch of tokens and a strip of the weight's columns, which it decodes a slab of
// rows at a time. So the weight stays packed, and each sum is one task's.
#include "cpu/matrix/matrix.h"
#include "cpu/ops/linear/batches.h"
#include "cpu/ops/linear/rounded_product.h"
#include "cpu/quant/decode.h"

namespace jaxops {
namespace {

// Whole blocks of every format. Each strip rounds the cotangent again, and takes half the room
// then.
constexpr int64_t kStripColumns = 256, kRoundedStripColumns = 512;
// A slab, and a piece of the batch with its sums, stay in a core's cache.
constexpr int64_t kSlabRows = 192, kPieceTokens = 96;
// Larger batches decode the weight less often, and smaller ones keep more threads busy.
constexpr int64_t kMaxBatch = 512, kTasksPerThread = 2;

bool Rounds(const LinearArgs& args) {
  return kRoundingPays && args.weight.rows.dtype != DType::kF32 && !args.exact &&
         !args.exact_gradient;
}

int64_t StripColumns(const LinearArgs& args) {
  return Rounds(args) ? kRoundedStripColumns : kStripColumns;
}

class Strip {
 public:
  Strip(const LinearArgs& args, const SortedTokens& tokens, const Batch& batch, int64_t first)
      : args_(args),
        weight_(args.weight),
        tokens_(tokens),
        batch_(batch),
        first_(first),
        columns_(std::min(StripColumns(args), weight_.width - first)) {}

  void Run() {
    for (int64_t row = 0; row < std::max<int64_t>(depth_, 1); row += kSlabRows) {
      if (!in_place_) Decode(row);
      if (rounds_) rounded_.SetRight(slab_.Rows(0, RowsFrom(row)).Columns(0, sums_.columns));
      for (int64_t token = 0; token < batch_.count; token += kPieceTokens) AddPiece(token, row);
    }
  }

 private:
  int64_t CallRow(int64_t token) const { return tokens_.RowOf(batch_.first + token); }
  int64_t TokensFrom(int64_t token) const { return std::min(kPieceTokens, batch_.count - token); }
  int64_t RowsFrom(int64_t row) const { return std::min(kSlabRows, depth_ - row); }

  // Where a column lies in a row's bytes, or where its block ends.
  int64_t BytesBefore(int64_t column) const {
    if (weight_.format.empty()) return column * SizeOf(weight_.rows.dtype);
    return WithFormat(weight_.format, [=]<typename Format>(Format) -> int64_t {
      return CeilDiv(column, Format::kBlockSize) * Format::kBlockBytes;
    });
  }

  Matrix Slab(int64_t first_row) const {
    if (!in_place_) return slab_;
    float* const matrix =
        weight_.rows.Row<float>(batch_.row, batch_.matrix * depth_ * weight_.width);
    return {matrix + first_row * weight_.width + first_, kSlabRows, columns_, weight_.width};
  }

  void Decode(int64_t first_row) const {
    const Matrix slab = slab_.Rows(0, RowsFrom(first_row)).Columns(0, columns_);
    const StoredRows stored = PartsOfRows(weight_, batch_.row, batch_.matrix, first_row, slab.rows,
                                          begin_, end_, gathered_);
    if (decode_) decode_(weight_, stored, slab);
    for (int64_t i = 0; i < slab.rows; ++i) {
      if (!decode_) Widen(stored.first + i * stored.stride, weight_.rows.dtype, columns_, slab[i]);
      if (!weight_.scale) continue;
      const float scale = *ScaleOf(weight_.scale, batch_.row, batch_.matrix, first_row + i);
      ScaleRows(slab_.Rows(i, 1), &scale, slab_.Rows(i, 1));
    }
  }

  // The product also computes on what lies past the tokens and the columns, which nothing reads.
  void AddPiece(int64_t first, int64_t first_row) {
    const int64_t count = TokensFrom(first), rows = RowsFrom(first_row);
    const auto cotangent = [&](int64_t i) { return args_.x.Row(CallRow(first + i), first_row); };
    const Matrix sums = sums_.Rows(first, RoundUp(count, kRowMultiple));
    LookAhead(first, first_row);
    if (rounds_) {
      const auto row = [&](int64_t i, int place) {
        return AsFloats(cotangent(i), args_.x.dtype, rows, piece_[place]);
      };
      rounded_.Multiply(row, count, sums, first_row, ahead_);
    } else {
      for (int64_t i = 0; i < count; ++i) Widen(cotangent(i), args_.x.dtype, rows, piece_[i]);
      Multiply(piece_.Columns(0, rows), Slab(first_row).Rows(0, rows), sums, ahead_,
               {.plus = first_row ? &sums : nullptr});
    }
    for (int64_t i = 0; first_row + rows == depth_ && i < count; ++i) {
      Narrow(sums[i], columns_, args_.out.dtype, args_.out.Row(CallRow(first + i), first_));
    }
  }

  // Plans to fetch what follows this piece's product. Experts' tokens are not neighbours, so for
  // them it is a poor guess.
  void LookAhead(int64_t token, int64_t row) {
    const auto add = [&](const Tensor& x, int64_t token, int64_t column, int64_t columns) {
      const int64_t size = SizeOf(x.dtype);
      ahead_.Add(x.Row(CallRow(token), column), columns * size, TokensFrom(token),
                 x.row_size * size);
    };
    ahead_.Clear();
    if (row + kSlabRows >= depth_) add(args_.out, token, first_, columns_);
    if ((token += kPieceTokens) >= batch_.count) token = 0, row += kSlabRows;
    if (row < depth_) add(args_.x, token, row, RowsFrom(row));
    if (row < depth_ && token == 0) {
      const int64_t unit = weight_.interleaved ? kGroupRows : 1;
      ahead_.Add(RowOf(weight_.rows, batch_.row, batch_.matrix, row) + begin_ * unit,
                 (end_ - begin_) * unit, RowsFrom(row) / unit, weight_.row_bytes * unit);
    }
    ahead_.Spread(kPieceTokens / kRowMultiple * sums_.columns / kColumnMultiple);
  }

  const LinearArgs& args_;
  const Weight& weight_;
  const SortedTokens& tokens_;
  const Batch& batch_;
  const int64_t first_, columns_, depth_ = weight_.rows.dims[1];
  const int64_t begin_ = BytesBefore(first_), end_ = BytesBefore(first_ + columns_);
  const RowDecoder decode_ = weight_.format.empty() ? nullptr : DecoderOf(weight_.format);
  const Scratch<uint8_t> gathered_{weight_.interleaved ? kSlabRows * (end_ - begin_ + 8) : 0};
  const ScratchMatrix slab_{kSlabRows, StripColumns(args_)}, piece_{kPieceTokens, kSlabRows};
  const ScratchMatrix sums_{RoundUp(batch_.count, kRowMultiple),
                            RoundUp(columns_, kColumnMultiple)};
  // Too few tokens to repay a copy of float32 weights.
  const bool in_place_ = weight_.rows.dtype == DType::kF32 && !weight_.scale &&
                         columns_ == sums_.columns && batch_.count <= 32;
  const bool rounds_ = Rounds(args_);
  RoundedProduct<kSlabRows, kRoundedStripColumns> rounded_;
  Lookahead ahead_;
};

void Pull(const LinearArgs& args, int64_t rows, Threads& threads) {
  const int64_t strips = CeilDiv(args.weight.width, StripColumns(args));
  if (strips == 0) return;
  const int64_t share = CeilDiv(rows * strips, kTasksPerThread * threads.count());
  const SortedTokens tokens(args, {}, rows, Clamp(share, kPieceTokens, kMaxBatch));
  tokens.ZeroTheOthers(args.out, threads);
  const std::span<const Batch> batches = tokens.batches();
  threads.ForEach(batches.size() * strips, [&](int64_t task) {
    // Neighbours share a strip, so that threads that take tasks in turn get the same work.
    Strip(args, tokens, batches[task % batches.size()], task / batches.size() * StripColumns(args))
        .Run();
  });
}

void LinearBackward(Call& call, Threads& threads) {
  const LinearArgs args = ReadLinearBackwardArgs(call, false);
  Pull(args, call.rows(), threads);
}

void ExpertLinearBackward(Call& call, Threads& threads) {
  const LinearArgs args = ReadLinearBackwardArgs(call, true);
  Pull(args, call.rows(), threads);
}

JAXOPS_HANDLER("linear_backward", LinearBackward);
JAXOPS_HANDLER("expert_linear_backward", ExpertLinearBackward);

}  // namespace
}  // namespace jaxops
