// The product of packed weights and x rounded to int8, four terms to an instruction.
#pragma once

#include "gpu/async_copy.h"
#include "gpu/ops/weights/product.h"
#include "gpu/ops/weights/reader.h"

namespace jaxops::gpu::weights {

constexpr int kRows = 2;

// One step of one token. A lane takes a group: two pieces with one scale.
struct Int8Step {
  static constexpr int kGroup = 2 * kPiece, kWidth = kGroup * kWarp;
  using Job = weights::Job<8, kRows>;

  struct alignas(16) Summary {
    float scale;
    int sums[2], total;  // Of the codes.
  };
  Piece codes[2][kWarp];
  Summary summaries[kWarp];
};

__global__ void __launch_bounds__(Int8Step::kWidth) PrepareX(Product product, Int8Step* x) {
  const float value = PaddedX<Int8Step::kWidth>(product);
  // Compared as bits, a NaN beats every number. It and infinity stay in the scale.
  const float largest = __uint_as_float(WarpMax(__float_as_uint(fabsf(value))));
  const int code = __float2int_rn(value / largest * 127);
  reinterpret_cast<int8_t*>(&x[blockIdx.x].codes[Lane() / kPiece][Warp()])[Lane() % kPiece] = code;
  const int first = WarpSum(Lane() < kPiece ? code : 0), total = WarpSum(code);
  if (Lane() == 0) x[blockIdx.x].summaries[Warp()] = {largest / 127, {first, total - first}, total};
}

__device__ inline int Dot(const Piece& unsigned_bytes, const Piece& signed_bytes, int sum) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;"
        : "+r"(sum)
        : "r"(unsigned_bytes.words[i]), "r"(signed_bytes.words[i]));
  }
  return sum;
}

// The product of a group, but for the scale of x.
template <typename Format>
__device__ float GroupProduct(const Coded* w, const Piece* x, const Int8Step::Summary& summary) {
  const auto run = [](const Coded& coded, int dot, int sum) {
    return Format::kHasOffset ? coded.scale * dot + coded.offset * sum : coded.scale * dot;
  };
  if constexpr (Format::kRun == Int8Step::kGroup) {
    const int dot = Dot(w[1].codes, x[1], Dot(w[0].codes, x[0], -Format::kZero * summary.total));
    return run(w[0], dot, summary.total);
  }
  const int* sums = summary.sums;
  return run(w[0], Dot(w[0].codes, x[0], -Format::kZero * sums[0]), sums[0]) +
         run(w[1], Dot(w[1].codes, x[1], -Format::kZero * sums[1]), sums[1]);
}

// Brings one row to shared memory, two steps at a time, while the two before are in use. Blocks
// have odd sizes, so the copies begin up to 15 bytes early, where memory is aligned.
template <typename Format>
class RowStream {
 public:
  static constexpr int kStepBytes = Int8Step::kWidth / Format::kBlockSize * Format::kBlockBytes;
  static_assert(2 * kStepBytes % 16 == 0);
  struct alignas(16) Stage {
    uint8_t bytes[2 * kStepBytes + 32];  // For the early bytes, and a reader's last whole word.
  };

  __device__ void Start(const uint8_t* row, int bytes) {
    skew_ = reinterpret_cast<uintptr_t>(row) % 16;
    next_ = row - skew_ + 16 * Lane();
    left_ = bytes + skew_ - 16 * Lane();
  }

  // `to` is this lane's first chunk of a stage.
  __device__ void Fetch(uint32_t to) {
    constexpr int kSpan = 2 * kStepBytes + 16;
    if (left_ % 16 == 0) {
#pragma unroll
      for (int at = 0; at < kSpan; at += 16 * kWarp) {
        if (at + 16 * Lane() < kSpan && at < left_) CopyAsync(to + at, next_ + at);
      }
    } else {
#pragma unroll 1
      for (int at = 0; at + 16 * Lane() < kSpan && at < left_; at += 16 * kWarp) {
        CopyAsync(to + at, next_ + at, Min(left_ - at, 16));
      }
    }
    next_ += 2 * kStepBytes;
    left_ -= 2 * kStepBytes;
  }

  // This lane's group of one of the stage's steps.
  __device__ void Read(const Stage& stage, int step, const uint8_t* grid, Coded* pieces) const {
    constexpr uint32_t kGroups = Format::kBlockSize / Int8Step::kGroup;
    const uint32_t lane = Lane();
    const uint8_t* block =
        stage.bytes + step * kStepBytes + (skew_ + lane / kGroups * Format::kBlockBytes);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      pieces[i] = ReadPiece<Format, true>(block, lane % kGroups * 2 + i, grid);
    }
  }

 private:
  const uint8_t* next_;  // This lane's first chunk of the next stage.
  int left_;             // The bytes from there to the end of the row.
  int skew_;
};

template <typename Format>
__device__ void AddInt8Products(const Product& product, const Int8Step* __restrict__ x,
                                Int8Step::Job& job) {
  using Stage = typename RowStream<Format>::Stage;
  __shared__ Stage stages[kProductWarps][2][kRows];
  const Weight& weight = product.args.weight;
  RowStream<Format> rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r].Start(job.Row(r), weight.row_bytes);
  const uint32_t to = SharedAddress(stages[Warp()][0][0].bytes + 16 * Lane());
  const auto fetch = [&](int stage) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r].Fetch(to + (stage * kRows + r) * sizeof(Stage));
    CommitCopies();
  };
  fetch(0);
  int left = weight.width - Lane() * Int8Step::kGroup;
#pragma unroll 1
  for (uint32_t step = 0; step < product.steps; ++step, x += product.tokens) {
    const int stage = step / 2 % 2;
    if (step % 2 == 0) {
      __syncwarp();
      fetch(1 - stage);
      WaitForCopies<1>();
      __syncwarp();
    }
    if (left <= 0) continue;
    left -= Int8Step::kWidth;
    Coded pieces[kRows][2];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r].Read(stages[Warp()][stage][r], step % 2, weight.grid, pieces[r]);
    }
#pragma unroll
    for (int t = 0; t < std::size(job.sums); ++t) {
      if (t > 0 && t == job.tokens) break;
      const Piece codes[] = {x[t].codes[0][Lane()], x[t].codes[1][Lane()]};
      const Int8Step::Summary summary = x[t].summaries[Lane()];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        job.sums[t][r] += summary.scale * GroupProduct<Format>(pieces[r], codes, summary);
      }
    }
  }
  WaitForCopies<0>();
}

template <typename Format>
__global__ void __launch_bounds__(kProductThreads, 6)
    MultiplyInt8(const __grid_constant__ Product product, const Int8Step* __restrict__ x) {
  Int8Step::Job job(product);
  if (job.HasWeights()) AddInt8Products<Format>(product, x + job.first_token, job);
  job.Finish();
}

}  // namespace jaxops::gpu::weights
