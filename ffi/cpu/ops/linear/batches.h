// Sorts a product's tokens by their matrix, and cuts them into batches.
#pragma once

#include <algorithm>
#include <span>
#include <tuple>

#include "common/ops/weights.h"
#include "cpu/kernel.h"

namespace jaxops {

// A run of the sorted tokens that share a matrix.
struct Batch {
  int64_t first, count;
  int64_t row, matrix;  // The call's row of one of the tokens, and their expert.
};

// A row of the call is no token if its expert does not exist, or if `where` is false there.
class SortedTokens {
 public:
  SortedTokens(const LinearArgs& args, const Tensor& where, int64_t rows, int64_t largest_batch)
      : args_(args), rows_(rows), order_(rows), batches_(rows) {
    Sort(where);
    Split(largest_batch);
  }

  int64_t count() const { return count_; }
  int64_t RowOf(int64_t token) const { return order_[token]; }
  std::span<const Batch> batches() const { return {batches_.data(), batch_count_}; }

  void ZeroTheOthers(const Tensor& out, const Threads& threads) const {
    const int64_t bytes = out.row_size * SizeOf(out.dtype);
    threads.ForRanges(rows_ - count_, bytes / 32, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) std::memset(out.Row(order_[count_ + i]), 0, bytes);
    });
  }

 private:
  int64_t Expert(int64_t row) const { return args_.experts ? *args_.experts.Row<int32_t>(row) : 0; }

  // Equal for the rows of the call that use one matrix and one scale.
  auto Key(int64_t row) const {
    const Weight& weight = args_.weight;
    return std::tuple(weight.rows.map(row), weight.scale ? weight.scale.map(row) : 0, Expert(row));
  }

  void Sort(const Tensor& where) {
    for (int64_t row = 0, skipped = rows_; row < rows_; ++row) {
      const bool has_matrix = Expert(row) >= 0 && Expert(row) < args_.weight.rows.dims[0];
      order_[has_matrix && (!where || *where.Row<uint8_t>(row)) ? count_++ : --skipped] = row;
    }
    const auto before = [&](int64_t a, int64_t b) {
      return std::pair(Key(a), a) < std::pair(Key(b), b);
    };
    int64_t* const end = order_ + count_;
    if (!std::is_sorted(order_.data(), end, before)) std::sort(order_.data(), end, before);
  }

  void Split(int64_t limit) {
    for (int64_t first = 0, end = 0; first < count_; first = end) {
      const int64_t row = order_[first];
      while (end < count_ && Key(order_[end]) == Key(row)) ++end;
      const int64_t size = CeilDiv(end - first, CeilDiv(end - first, limit));
      for (int64_t start = first; start < end; start += size) {
        batches_[batch_count_++] = {start, std::min(size, end - start), row, Expert(row)};
      }
    }
  }

  const LinearArgs& args_;
  const int64_t rows_;
  const Scratch<int64_t> order_;  // The call's row of each sorted token, then the other rows.
  const Scratch<Batch> batches_;
  int64_t count_ = 0;
  size_t batch_count_ = 0;
};

}  // namespace jaxops
