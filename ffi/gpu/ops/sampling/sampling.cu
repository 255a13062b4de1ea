// filter_logits and sample: one launch, which reads each logit once.
#include "common/ops/sampling.h"
#include "gpu/ops/sampling/leading.h"

namespace jaxops::gpu::sampling {
namespace {

// The log-weight of a token whose surprise equals the entropy.
__device__ float MeanLogWeight(Row& row, Scale scale) {
  Mass weights = 0, surprises = 0;
  row.ForEach([&](float z, int) {
    const float weight = __expf(scale(z));
    weights += MassOf(weight);
    if (weight > 0) surprises += MassOf(weight * -scale(z));
  });
  weights = row.team().Sum(weights);
  return -float(row.team().Sum(surprises)) / fmaxf(weights, kUnitMass);
}

__device__ void Filter(Row& row, const Filters& filters, int64_t vocabulary) {
  __shared__ Histogram histogram;
  const auto logit = [](float z) { return z; };
  const auto count = [](float z) -> Mass { return z > -INFINITY; };
  if (filters.top_k == 1) return KeepUpTo(row, logit, count, RankOf(row.maximum()), 1);
  if (filters.top_k < vocabulary) {
    KeepLeading(row, histogram, logit, count, [&](Mass) -> Mass { return filters.top_k; });
  }

  Scale scale = row.Scaled(filters.filter_scale);
  const auto mass = [&](float z) { return scale.MassAt(z); };
  // In float32, a tenth of ten equal tokens is one token, as whoever wrote 0.1 meant.
  const auto share = [](float p) { return [=](Mass all) { return __float2ull_ru(p * all); }; };
  if (filters.typical_p < 1) {
    const float mean = MeanLogWeight(row, scale);
    const auto typicality = [&](float z) { return -fabsf(__fsub_rn(scale(z), mean)); };
    KeepLeading(row, histogram, typicality, mass, share(filters.typical_p));
    row.UpdateMaximum();
    scale = row.Scaled(filters.filter_scale);
  }
  if (filters.top_p < 1) KeepLeading(row, histogram, logit, mass, share(filters.top_p));
  if (filters.min_p > 0) {
    const float least = logf(filters.min_p);
    row.Keep([&](float z) { return scale(z) >= least; });
  }
}

__global__ void __launch_bounds__(kMaxThreads) FilterRows(SamplingArgs args, Layout layout) {
  Row row(args.vocabulary, layout);
  FloatsOf(args.logits, row.index()).Typed([&](auto* logits) {
    row.Load([&](int token) { return Widen(logits[token]); });
  });
  const Filters filters = args.FiltersOf(row.index());
  Filter(row, filters, args.vocabulary);
  if (args.uniform) {
    const Scale scale = row.Scaled(filters.draw_scale);
    Draw(
        row, [&](float z) { return scale.MassAt(z); }, *args.uniform.Row<float>(row.index()),
        args.out.Row<int32_t>(row.index()));
  } else {
    row.Store(args.out.Row<float>(row.index()), filters.temperature);
  }
  Team::Sync();
}

void FilterLogits(Call& call, Stream& stream) {
  const SamplingArgs args = ReadFilterLogitsArgs(call);
  LaunchRows(stream, FilterRows, args, reinterpret_cast<float*>(args.out.data));
}

void Sample(Call& call, Stream& stream) {
  const SamplingArgs args = ReadSampleArgs(call);
  void* spill = call.Scratch(args.rows * args.vocabulary * sizeof(float));
  LaunchRows(stream, FilterRows, args, static_cast<float*>(spill));
}

JAXOPS_HANDLER("filter_logits", FilterLogits);
JAXOPS_HANDLER("sample", Sample);

}  // namespace
}  // namespace jaxops::gpu::sampling
