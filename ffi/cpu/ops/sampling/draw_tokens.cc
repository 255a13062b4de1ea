// All that the engine does from logits to tokens, with each row's own settings, in one call. The
// specification is `jaxops/_engine/sampler.py`, which is made of the sampling ops. As a program
// that takes XLA a second to compile, for each size of step.
#include <bit>
#include <cstring>

#include "cpu/ops/sampling/steps.h"
#include "cpu/ops/sampling/survivors.h"

namespace jaxops {
namespace {

constexpr int32_t kNoToken = -1;

// As `Controls` there.
struct Controls {
  float temperature;
  int32_t top_k;
  float typical_p, top_p, min_p;
  int32_t temperature_last;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int32_t penalty_window, logprobs, mirostat;
  float tau, eta, guidance_scale;
  uint32_t seed_high, seed_low;
  float mu;
  int32_t prompt_length, length, bias, history, mask;
};

// `jax.random.uniform` of the Threefry key (high, low).
float Uniform(uint32_t high, uint32_t low) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {high, low, high ^ low ^ 0x1BD11BDA};
  uint32_t a = high, b = low;
  for (uint32_t round = 1; round <= 5; ++round) {
    for (const int rotation : kRotations[(round - 1) % 2]) {
      a += b;
      b = std::rotl(b, rotation) ^ a;
    }
    a += keys[round % 3];
    b += keys[(round + 1) % 3] + round;
  }
  return ((a ^ b) >> 9) * 0x1p-23f;
}

bool HasNan(const float* x, int64_t count) {
  Ints found = {};
  ForEachVector(count, [&](int64_t i, auto lanes) {
    const Floats v = Load(x + i, lanes);
    found |= v != v;
  });
  return Sum(ToFloats(found)) != 0;
}

struct Args {
  explicit Args(Call& call)
      : controls(call.Input("controls", DType::kS32, {sizeof(Controls) / 4})),
        firsts(call.Input("firsts", DType::kS32, {})),
        spans(call.Input("spans", DType::kS32, {})),
        logits(call.Shared("logits", DType::kF32, {kAny, kAny})),
        ids(call.OptionalShared("ids", DType::kS32, {logits.dims[0]})),
        biases(call.Shared("biases", DType::kF32, {kAny, kAny})),
        histories(call.Shared("histories", DType::kS32, {biases.dims[0], kAny})),
        masks(call.Shared("masks", DType::kS32, {kAny, CeilDiv(vocabulary(), 32)})),
        counts(call.AliasedOutput(call.Input("counts", DType::kS32, {}))),
        tokens(call.AliasedOutput(call.Input("tokens", DType::kS32, {kAny}))),
        mu(call.AliasedOutput(call.Input("mu", DType::kF32, {most()}))),
        logprobs(call.AliasedOutput(call.Input("logprobs", DType::kF32, {most()}))),
        top_tokens(call.AliasedOutput(call.Input("top_tokens", DType::kS32, {most(), kAny}))),
        top_logprobs(call.AliasedOutput(call.Input("top_logprobs", DType::kF32, {most(), top()}))),
        rows(call.rows()) {
    Require(top() > 0 && top() <= vocabulary() && vocabulary() <= INT32_MAX,
            "the vocabulary is too small or too large");
    Require(logits.dims[0] > 0 && biases.dims[0] > 0 && masks.dims[0] > 0, "a table is empty");
  }

  int64_t vocabulary() const { return biases.dims[1]; }
  int64_t most() const { return tokens.dims[0]; }
  int64_t top() const { return top_tokens.dims[1]; }

  const Tensor controls, firsts, spans, logits, ids, biases, histories, masks;
  const Tensor counts, tokens, mu, logprobs, top_tokens, top_logprobs;
  const int64_t rows;
};

// Line `index` of a table, or the nearest that there is.
template <typename T>
const T* Line(const Tensor& table, int64_t row, int64_t index) {
  return table.Row<T>(row, Clamp(index, 0, table.dims[0] - 1) * table.dims[1]);
}

class Drawer {
 public:
  Drawer(const Args& args, int64_t row)
      : args_(args),
        row_(row),
        size_(args.vocabulary()),
        drawn_(args.tokens.Row<int32_t>(row)),
        steered_(size_),
        spare_(size_) {
    std::memcpy(&own_, args.controls.Row(row), sizeof own_);
  }

  // Draws from each of its lines of logits in turn, for as long as it draws what the next one read.
  void Run() {
    int32_t& count = *args_.counts.Row<int32_t>(row_);
    const int64_t first = *args_.firsts.Row<int32_t>(row_), span = *args_.spans.Row<int32_t>(row_);
    for (int64_t place = 0; place < span && count >= 0 && count < args_.most(); ++place) {
      const int64_t line = Clamp(first + place, 0, args_.logits.dims[0] - 1);
      if (place > 0 && !(args_.ids && drawn_[count - 1] == *args_.ids.Row<int32_t>(row_, line)))
        return;
      Draw(place, count);
      ++count;
    }
  }

 private:
  void Draw(int64_t place, int64_t count) {
    const float* const bias = Line<float>(args_.biases, row_, own_.bias);
    const float* const raw = LogitsAt(row_, place);
    float* const z = steered_;
    bool has_nan = HasNan(raw, size_);
    ForEachVector(size_, [=](int64_t i, auto lanes) {
      Store(Load(raw + i, lanes) + Load(bias + i, lanes), z + i, lanes);
    });
    if (own_.mask >= 0) ApplyMask(Line<uint32_t>(args_.masks, row_, own_.mask + count));
    if (own_.guidance_scale != 1) {
      const float* const negative = LogitsAt(std::min(row_ + 1, args_.rows - 1), place);
      has_nan |= HasNan(negative, size_);
      Guide(z, negative, size_, own_.guidance_scale, z);
    }
    if (own_.history >= 0) ApplyPenalties(count);
    float* const mu = args_.mu.Row<float>(row_);
    const auto [token, next_mu] = Choose(count, count > 0 ? mu[count - 1] : own_.mu);
    drawn_[count] = has_nan ? kNoToken : token;
    mu[count] = next_mu;
    if (own_.logprobs >= 0) Score(place, count, token);
  }

  // A draft's vocabulary may be padded to another size than the target's.
  const float* LogitsAt(int64_t row, int64_t place) const {
    const float* const line =
        Line<float>(args_.logits, row, *args_.firsts.Row<int32_t>(row) + place);
    const int64_t width = args_.logits.dims[1];
    if (width >= size_) return line;
    std::fill(std::copy_n(line, width, spare_.data()), spare_ + size_, -kInfinity);
    return spare_;
  }

  void ApplyMask(const uint32_t* words) const {
    float* const z = steered_;
    ForEachVector(size_, [=](int64_t i, auto lanes) {
      const Uints bits =
          ((Uints{} + words[i / 32]) >> (Uints)(Iota() + static_cast<int>(i % 32))) & 1;
      Store(bits != 0 ? Load(z + i, lanes) : Splat(-kInfinity), z + i, lanes);
    });
  }

  void ApplyPenalties(int64_t count) const {
    const int64_t earlier = Clamp(own_.length, 0, args_.histories.dims[1]), all = earlier + count;
    const Scratch<int32_t> history(all), counts(size_);
    const int32_t* const stored = Line<int32_t>(args_.histories, row_, own_.history);
    std::copy_n(drawn_, count, std::copy_n(stored, earlier, history.data()));
    const auto apply = [&](const Penalties& penalties, int64_t wanted) {
      const int64_t last = Clamp(own_.penalty_window < 0 ? wanted : own_.penalty_window, 0, all);
      Penalise(penalties, history + (all - last), last, size_, counts, steered_);
    };
    apply({own_.repetition_penalty, 0, 0}, all);
    apply({1, own_.frequency_penalty, own_.presence_penalty}, all - own_.prompt_length);
  }

  std::pair<int32_t, float> Choose(int64_t count, float mu) const {
    const uint32_t position = own_.length + count;
    const float uniform = Uniform(own_.seed_high + position, own_.seed_low + position);
    const Filters filters = Filters::Of(own_.temperature, own_.top_k, own_.typical_p, own_.top_p,
                                        own_.min_p, own_.temperature_last, size_);
    const Survivors kept(steered_, size_, filters);
    if (own_.mirostat <= 0) return {kept.Draw(uniform, filters.draw_scale), mu};
    kept.Write(filters.temperature, spare_);
    return Mirostat{own_.mirostat == 1 ? 1 : 2, own_.tau, own_.eta}.Draw(spare_, size_, mu,
                                                                         uniform);
  }

  void Score(int64_t place, int64_t count, int32_t token) const {
    const float* const raw = LogitsAt(row_, place);
    Guide(raw, raw, size_, 1, steered_);
    *args_.logprobs.Row<float>(row_, count) = steered_[token];
    const int64_t top = args_.top();
    BestLogits(steered_, size_, top, args_.top_logprobs.Row<float>(row_, count * top),
               args_.top_tokens.Row<int32_t>(row_, count * top));
  }

  const Args& args_;
  const int64_t row_, size_;
  Controls own_;
  int32_t* const drawn_;
  const Scratch<float> steered_, spare_;
};

void DrawTokens(Call& call, Threads& threads) {
  const Args args(call);
  const Scratch<int64_t> due(args.rows);
  int64_t count = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    if (*args.spans.Row<int32_t>(row) > 0) due[count++] = row;
  }
  threads.ForEach(count, [&](int64_t i) { Drawer(args, due[i]).Run(); });
}

JAXOPS_HANDLER("draw_tokens", DrawTokens);

}  // namespace
}  // namespace jaxops
