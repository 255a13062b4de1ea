// apply_guidance and speculative_verify, which compare softmaxes. A first launch sums each chunk of
// every line of logits, so that even one row fills the GPU, and the second merges what it needs.
#include "common/ops/guidance.h"
#include "common/ops/speculative.h"
#include "gpu/ops/sampling/row.h"

namespace jaxops::gpu::sampling {
namespace {

constexpr int kThreads = 256, kItems = 16, kChunk = kThreads * kItems;

struct Softmax {
  float maximum, total;  // The maximum is never -inf.

  // A NaN logit counts as -inf.
  __device__ float LogWeight(float z) const { return Scale{maximum, 1}(fmaxf(z, -INFINITY)); }
  __device__ float Probability(float z) const { return __fdividef(__expf(LogWeight(z)), total); }
};

// A row's lines of logits: those of one tensor, and then those of another.
struct Lines {
  Tensor first, second;
  int first_count, count, vocabulary, chunks;
  Softmax* parts;

  __device__ Floats Logits(int64_t row, int line) const {
    if (line < first_count) return FloatsOf(first, row, int64_t{line} * vocabulary);
    return FloatsOf(second, row, int64_t{line - first_count} * vocabulary);
  }

  // This thread's part of a chunk.
  __device__ void Load(int64_t row, int line, int chunk, float* z) const {
    const int left = vocabulary - chunk * kChunk - threadIdx.x;
    (Logits(row, line) + (chunk * kChunk + threadIdx.x)).Typed([&](auto* from) {
#pragma unroll
      for (int i = 0; i < kItems; ++i) z[i] = i * kThreads < left ? Widen(from[i * kThreads]) : NAN;
    });
  }

  // A whole warp calls this. The total is at least 1, even if there is no weight at all.
  __device__ Softmax SoftmaxOf(int64_t row, int line) const {
    const Softmax* mine = parts + (row * count + line) * chunks;
    Softmax all = {-FLT_MAX, 0};
    for (int i = Lane(); i < chunks; i += kWarp) all.maximum = fmaxf(all.maximum, mine[i].maximum);
    all.maximum = WarpMax(all.maximum);
    for (int i = Lane(); i < chunks; i += kWarp) {
      all.total += mine[i].total * __expf(all.LogWeight(mine[i].maximum));
    }
    return {all.maximum, fmaxf(WarpSum(all.total), 1)};
  }
};

__global__ void __launch_bounds__(kThreads) SumChunks(Lines lines) {
  const int line = blockIdx.x / lines.chunks;
  float z[kItems];
  lines.Load(line / lines.count, line % lines.count, blockIdx.x % lines.chunks, z);
  Softmax part = {-FLT_MAX, 0};
#pragma unroll
  for (const float logit : z) part.maximum = fmaxf(part.maximum, logit);
  part.maximum = BlockMax(part.maximum);
#pragma unroll
  for (const float logit : z) part.total += __expf(part.LogWeight(logit));
  part.total = BlockSum(part.total);
  if (threadIdx.x == 0) lines.parts[blockIdx.x] = part;
}

Lines SumLines(const Tensor& first, int first_count, const Tensor& second, int second_count,
               int64_t rows, int64_t vocabulary, Arena& arena, Stream& stream) {
  Require(vocabulary <= kMaxVocabulary, "the vocabulary is too large");
  const int count = first_count + second_count, chunks = CeilDiv(vocabulary, kChunk);
  const int64_t parts = rows * count * chunks;
  const Lines lines = {
      first, second, first_count, count, int(vocabulary), chunks, arena.Take<Softmax>(parts)};
  Launch(stream, SumChunks, {parts, kThreads}, lines);
  return lines;
}

__global__ void __launch_bounds__(kThreads) Guide(GuidanceArgs args, Lines lines) {
  const int row = blockIdx.x / lines.chunks, chunk = blockIdx.x % lines.chunks;
  float z[2][kItems];
#pragma unroll
  for (int line = 0; line < 2; ++line) lines.Load(row, line, chunk, z[line]);
#pragma unroll
  for (int line = 0; line < 2; ++line) {
    const Softmax softmax = lines.SoftmaxOf(row, line);
    const float log_total = logf(softmax.total);
#pragma unroll
    for (float& logit : z[line]) logit = softmax.LogWeight(logit) - log_total;
  }
  const float scale = args.ScaleOf(row);
  float* out = args.out.Row<float>(row);
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const float c = z[0][i], u = z[1][i];
    // Starting from the nearer end keeps scales 0 and 1 exact.
    const float guided = scale < 0.5f ? u + scale * (c - u) : c + (scale - 1) * (c - u);
    const int token = chunk * kChunk + i * kThreads + threadIdx.x;
    if (token < lines.vocabulary) out[token] = c > -INFINITY && u > -INFINITY ? guided : c;
  }
}

void RunGuidance(const GuidanceArgs& args, Arena& arena, Stream& stream) {
  const Lines lines =
      SumLines(args.logits, 1, args.guidance_logits, 1, args.rows, args.vocabulary, arena, stream);
  Launch(stream, Guide, {args.rows * lines.chunks, kThreads}, args, lines);
}

struct Verification : SpeculativeArgs {
  Lines lines;
};

// The target's and the draft's probabilities at one place. A whole warp makes it.
class Place {
 public:
  __device__ Place(const Verification& args, int row, int place)
      : target_logits_(args.lines.Logits(row, place)), target_(args.lines.SoftmaxOf(row, place)) {
    const int token = place < args.drafts ? *args.draft_tokens.Row<int32_t>(row, place) : -1;
    drafted_ = token < args.vocabulary ? Max(token, -1) : -1;
    if (drafted_ < 0 || !args.draft_logits) return;
    draft_logits_ = args.lines.Logits(row, args.lines.first_count + place);
    draft_ = args.lines.SoftmaxOf(row, args.lines.first_count + place);
  }

  __device__ bool Accepts(float uniform) const {
    return drafted_ >= 0 && uniform * Q(drafted_) < P(drafted_);
  }
  __device__ float P(int token) const { return target_.Probability(target_logits_[token]); }
  __device__ float Q(int token) const {
    return draft_logits_.data ? draft_.Probability(draft_logits_[token]) : token == drafted_;
  }

 private:
  Floats target_logits_, draft_logits_ = {};
  Softmax target_, draft_ = {};
  int drafted_;
};

__global__ void __launch_bounds__(kMaxThreads) Verify(Verification args, Layout layout) {
  Row row(args.vocabulary, layout);
  const int drafts = args.drafts;
  const float* uniforms = args.uniform.Row<float>(row.index());
  int stop = drafts;
  for (int place = Warp(); place < stop; place += Warps()) {
    if (!Place(args, row.index(), place).Accepts(uniforms[place])) stop = place;
  }
  stop = -BlockMax(-stop);

  // If the draft leaves nothing of the target's probability, the draw is from all of it.
  const Place place(args, row.index(), stop);
#pragma unroll 1
  for (int share = 1; share >= 0; --share) {
    row.Load([&](int token) { return fmaxf(place.P(token) - share * place.Q(token), 0); });
    if (row.maximum() > 0) break;
  }
  int32_t* tokens = args.tokens.Row<int32_t>(row.index());
  const float unit = 1 / fmaxf(row.maximum(), FLT_MIN);
  Draw(row, [&](float weight) { return MassOf(weight * unit); }, uniforms[drafts], tokens + stop);
  if (Team::rank() == 0) {
    for (int i = threadIdx.x; i <= drafts; i += blockDim.x) {
      if (i != stop) tokens[i] = i < stop ? *args.draft_tokens.Row<int32_t>(row.index(), i) : -1;
    }
    if (threadIdx.x == 0) *args.count.Row<int32_t>(row.index()) = stop + 1;
  }
  Team::Sync();
}

void RunVerification(const SpeculativeArgs& args, Arena& arena, Stream& stream) {
  Require(args.drafts < INT_MAX / 2, "the draft is too long");
  const Lines lines =
      SumLines(args.target_logits, args.drafts + 1, args.draft_logits,
               args.draft_logits ? args.drafts : 0, args.rows, args.vocabulary, arena, stream);
  LaunchRows(stream, Verify, Verification{args, lines},
             arena.Take<float>(args.rows * args.vocabulary));
}

void ApplyGuidance(Call& call, Stream& stream) {
  RunWithScratch(RunGuidance, ReadGuidanceArgs(call), call, stream);
}

void SpeculativeVerify(Call& call, Stream& stream) {
  RunWithScratch(RunVerification, ReadSpeculativeArgs(call), call, stream);
}

int64_t GuidanceScratch(const Sizes& sizes) {
  return ScratchBytes(RunGuidance,
                      {.rows = sizes.at("rows"), .vocabulary = sizes.at("vocabulary")});
}

int64_t VerificationScratch(const Sizes& sizes) {
  return ScratchBytes(RunVerification, {.draft_logits = {.present = true},
                                        .rows = sizes.at("rows"),
                                        .drafts = sizes.at("drafts"),
                                        .vocabulary = sizes.at("vocabulary")});
}

JAXOPS_HANDLER("apply_guidance", ApplyGuidance);
JAXOPS_HANDLER("speculative_verify", SpeculativeVerify);
JAXOPS_SCRATCH("apply_guidance", GuidanceScratch);
JAXOPS_SCRATCH("speculative_verify", VerificationScratch);

}  // namespace
}  // namespace jaxops::gpu::sampling
