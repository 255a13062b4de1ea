// linear, fused_linear and expert_linear: sorts the tokens by their matrix, and shares out its
// rows.
#include <algorithm>
#include <numeric>

#include "cpu/ops/activations.h"
#include "cpu/ops/linear/batches.h"
#include "cpu/ops/linear/forecast.h"
#include "cpu/ops/linear/product.h"
#include "cpu/ops/rms_norm.h"
#include "cpu/quant/decode.h"

namespace jaxops {

void Sink::Put(int64_t first_token, int64_t count, int64_t first_row, int64_t rows,
               const float* sums, int64_t stride) const {
  const Sink sink = *this;  // Or each store would have the fields read again.
  const int64_t first = column + first_row;
  WithFloat(dtype, [&]<typename T>(T*) {
    for (int64_t t = 0; t < count; ++t, sums += stride) {
      const Token token = sink.tokens[first_token + t];
      T* const out = static_cast<T*>(token.out) + first;
      ForEachVector(rows, [&](int64_t i, auto lanes) {
        Floats y = Load(sums + i, lanes);
        if (sink.scales)
          y *= sink.scale_per_row ? Load(sink.scales + first_row + i, lanes) : Splat(*sink.scales);
        if (token.bias) y += Load(token.bias + first + i, lanes);
        y *= sink.factor;
        if (token.residual) y += Load(static_cast<const T*>(token.residual) + first + i, lanes);
        Store(y, out + i, lanes);
      });
    }
  });
}

namespace {

// Tokens are taken in batches that stay in a core's cache while every panel passes them.
constexpr int64_t kBatchBytes = 768 << 10, kMinBatch = 192;
// Wide panels read tokens slowly enough for the shared cache, and a larger batch packs them less
// often. It grows only while the threads have enough parts.
constexpr int64_t kGrownBatchBytes = kVectorBytes == 64 ? 4 << 20 : kBatchBytes;
constexpr int64_t kPartsPerThread = 8;

class Multiplication {
 public:
  Multiplication(const LinearArgs& args, const FusedSteps& steps, int64_t rows, int threads)
      : args_(args),
        steps_(steps),
        weight_(args.weight),
        activate_(ActivationNamed(steps.activation)),
        decode_(args.exact && !weight_.format.empty() ? DecoderOf(weight_.format) : nullptr),
        product_(weight_.format.empty()
                     ? DenseProduct(weight_.rows.dtype, weight_.width, args.exact)
                 : decode_ ? DenseProduct(DType::kF32, weight_.width, true)
                           : QuantizedProduct(weight_.format, weight_.width)),
        tokens_(args, steps.where, rows, LargestBatch(rows, threads)),
        outs_(rows),
        streamed_(rows),
        prepared_(rows * product_.token_bytes) {
    for (const Batch& batch : tokens_.batches()) {
      std::fill_n(streamed_ + batch.first, batch.count, IsStreamed(batch));
    }
  }

  void Run(const Threads& threads) const {
    tokens_.ZeroTheOthers(args_.out, threads);
    threads.ForRanges(tokens_.count(), weight_.width,
                      [&](int64_t begin, int64_t end) { Prepare(begin, end); });
    const std::span<const Batch> batches = tokens_.batches();
    const bool all_streamed = std::all_of(batches.begin(), batches.end(),
                                          [&](const Batch& batch) { return IsStreamed(batch); });
    // Either unit is whole groups of rows.
    const int64_t unit =
        all_streamed && !decode_ ? kStreamRows : RoundUp(product_.panel_rows, kGroupRows);
    const int64_t out = args_.out.dims[0], units = CeilDiv(out, unit);
    const auto multiply = [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const int64_t first = begin % units, last = std::min(units, first + end - begin);
        Multiply(batches[begin / units], first * unit, std::min(last * unit, out));
        begin += last - first;
      }
    };
    const bool one_stream = all_streamed && batches.size() == 1 && !args_.experts;
    // A few tokens take little longer than one.
    const int64_t passes = batches.empty() ? 0 : CeilDiv(tokens_.count(), 4 * batches.size());
    threads.ForRanges(
        batches.size() * units, unit * weight_.width * passes, multiply,
        one_stream ? Forecast(weight_.rows.data, out * weight_.row_bytes) : Upcoming());
  }

 private:
  int64_t LargestBatch(int64_t rows, int threads) const {
    const auto fitting = [&](int64_t bytes) {
      return std::max(kMinBatch, bytes / (product_.token_bytes + 1));
    };
    const int64_t panels = args_.out.dims[0] / product_.panel_rows;
    return Clamp(rows * panels / (kPartsPerThread * threads), fitting(kBatchBytes),
                 fitting(kGrownBatchBytes));
  }

  bool IsStreamed(const Batch& batch) const { return batch.count <= product_.streamed_tokens; }

  void Prepare(int64_t begin, int64_t end) const {
    const int64_t width = weight_.width;
    const Scratch<float> wide(args_.x.row_size), wide_norm(steps_.norm ? width : 0);
    for (int64_t token = begin; token < end; ++token) {
      const int64_t row = tokens_.RowOf(token);
      const float* x = AsFloats(args_.x.Row(row), args_.x.dtype, args_.x.row_size, wide);
      if (activate_) {
        activate_(x, steps_.gated ? x + width : nullptr, width, wide);
        x = wide;
      }
      if (const Tensor& norm = steps_.norm) {
        Normalize(x, AsFloats(norm.Row(row), norm.dtype, width, wide_norm), width, steps_.eps,
                  wide.data());
        x = wide;
      }
      char* const prepared = prepared_ + token * product_.token_bytes;
      product_.prepare(x, width, prepared);
      if (product_.arrange && !streamed_[token]) product_.arrange(prepared, width);
      outs_[token] = {args_.out.Row(row), args_.bias ? args_.bias.Row<float>(row) : nullptr,
                      steps_.residual ? steps_.residual.Row(row) : nullptr};
    }
  }

  Part PartOf(const Batch& batch, int64_t begin, int64_t end) const {
    const Tensor& scale = weight_.scale;
    const float* scales = scale ? ScaleOf(scale, batch.row, batch.matrix, begin) : nullptr;
    return {.weight = &weight_,
            .rows = RowOf(weight_.rows, batch.row, batch.matrix, begin),
            .row_count = end - begin,
            .tokens = prepared_ + batch.first * product_.token_bytes,
            .token_count = batch.count,
            .token_bytes = product_.token_bytes,
            .sink = {outs_ + batch.first, steps_.factor, args_.out.dtype, begin, scales,
                     scale.dims[1] > 1}};
  }

  void Multiply(const Batch& batch, int64_t begin, int64_t end) const {
    const auto multiply = IsStreamed(batch) ? product_.stream : product_.panels;
    if (!decode_) return multiply(PartOf(batch, begin, end));

    // An exact product decodes a panel's rows, and takes them as a dense weight.
    Weight decoded;
    decoded.width = weight_.width;
    decoded.row_bytes = DecodedSize(weight_.width) * sizeof(float);
    const Scratch<uint8_t> rows(product_.panel_rows * decoded.row_bytes),
        gathered(weight_.row_bytes);
    for (; begin < end; begin += product_.panel_rows) {
      Part part = PartOf(batch, begin, std::min(begin + product_.panel_rows, end));
      for (int64_t row = 0; row < part.row_count; ++row) {
        float* values = reinterpret_cast<float*>(rows + row * decoded.row_bytes);
        const StoredRows bytes = WholeRow(weight_, batch.row, batch.matrix, begin + row, gathered);
        decode_(weight_, bytes, {values, 1, weight_.width});
      }
      part.weight = &decoded;
      part.rows = rows;
      multiply(part);
    }
  }

  const LinearArgs& args_;
  const FusedSteps& steps_;
  const Weight& weight_;
  const Activation activate_;
  const RowDecoder decode_;  // Set if a quantised weight is to be multiplied exactly.
  const Product product_;
  const SortedTokens tokens_;
  const Scratch<Sink::Token> outs_;
  const Scratch<bool> streamed_;  // Of each sorted token.
  const Scratch<char> prepared_;
};

void Multiply(const LinearArgs& args, const FusedSteps& steps, Call& call, Threads& threads) {
  if (args.out.row_size > 0) Multiplication(args, steps, call.rows(), threads.count()).Run(threads);
}

void Linear(Call& call, Threads& threads) {
  Multiply(ReadLinearArgs(call, false), {}, call, threads);
}
void ExpertLinear(Call& call, Threads& threads) {
  Multiply(ReadLinearArgs(call, true), {}, call, threads);
}

void FusedLinear(Call& call, Threads& threads) {
  FusedSteps steps;
  Multiply(ReadFusedLinearArgs(call, steps), steps, call, threads);
}

JAXOPS_HANDLER("linear", Linear);
JAXOPS_HANDLER("expert_linear", ExpertLinear);
JAXOPS_HANDLER("fused_linear", FusedLinear);

}  // namespace
}  // namespace jaxops
