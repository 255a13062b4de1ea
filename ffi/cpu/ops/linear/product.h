// What the handler and the two kinds of product, dense and quantised, know of each other.
//
// Few tokens are bound by memory: they stream the weight's rows as they lie. More tokens first
// repack a *panel* of rows so that each lane is one row, and then multiply it by *tiles* of tokens
// whose sums stay in registers. Either way a token's results have the same bits.
#pragma once

#include "common/ops/weights.h"
#include "cpu/kernel.h"

namespace jaxops {

// Where a part's results go.
struct Sink {
  struct Token {
    void* out;          // Its whole row of results: residual + factor * (sums + bias).
    const float* bias;  // This and the next may be null.
    const void* residual;
  };

  const Token* tokens;
  float factor;
  DType dtype;
  int64_t column;       // Of the part's first weight row.
  const float* scales;  // Null, or what multiplies the part's first weight row.
  bool scale_per_row;

  // Takes `sums[token * stride + row]`.
  void Put(int64_t first_token, int64_t count, int64_t first_row, int64_t rows, const float* sums,
           int64_t stride) const;

  // A tile's results lie a whole row apart, where no hardware prefetcher looks for them.
  JAXOPS_INLINE void Prefetch(int64_t first_token, int64_t count, int64_t row) const {
    const int64_t offset = (column + row) * (dtype == DType::kF32 ? 4 : 2);
    for (const Token* token = tokens + first_token; count > 0; --count, ++token) {
      __builtin_prefetch(static_cast<char*>(token->out) + offset, 1);
      if (token->residual) __builtin_prefetch(static_cast<const char*>(token->residual) + offset);
    }
  }
};

// Some tokens times some neighbouring rows of one matrix.
struct Part {
  const Weight* weight;
  const uint8_t* rows;
  int64_t row_count;
  const char* tokens;  // As `prepare` left them, `token_bytes` apart.
  int64_t token_count;
  int64_t token_bytes;
  Sink sink;
};

struct Product {
  int64_t token_bytes;
  int64_t streamed_tokens;  // The most for which `stream` is faster than `panels`.
  int64_t panel_rows;
  void (*prepare)(const float* x, int64_t width, void* out);
  void (*arrange)(void* token, int64_t width);  // What `panels` needs after that, or null.
  void (*stream)(const Part&);
  void (*panels)(const Part&);
};

Product DenseProduct(DType dtype, int64_t width, bool exact);
Product QuantizedProduct(std::string_view format, int64_t width);

// The neighbouring rows whose sums `stream` writes together.
constexpr int64_t kStreamRows = kGroupRows;

// Asks for weights some way ahead of their use. It may overshoot.
class Prefetcher {
 public:
  Prefetcher(const void* from, int64_t ahead) : at_(reinterpret_cast<uintptr_t>(from) + ahead) {}

  template <int kBytes>
  JAXOPS_INLINE void Advance(int64_t by = kBytes) {
    JAXOPS_UNROLL
    for (int i = 0; i < kBytes; i += 64) FetchLine(at_ + i);
    at_ += by;
  }

  // Advances by some lines of memory, but only as far as `end`.
  JAXOPS_INLINE void AdvanceTowards(const Prefetcher& end, int64_t lines) {
    for (; at_ < end.at_ && lines > 0; --lines) Advance<64>();
  }

 private:
  uintptr_t at_;
};

}  // namespace jaxops
