#include "cpu/ops/recurrent/chunked_backward.h"

namespace jaxops {

void ChunkedBackward::RunBlock(const Wave& wave, int64_t task) {
  s_ = c_.chunks.sequences()[task / wave.count / c_.groups];
  const int64_t group = task / wave.count % c_.groups, block = task % wave.count;
  const int64_t per_group = c_.heads / c_.groups;
  const int64_t in_group = (wave.first_block + block) * wave.heads_per_block;
  const int64_t first = group * per_group + in_group;
  const int64_t heads = std::min(wave.heads_per_block, per_group - in_group);
  const int64_t chunks = CeilDiv(s_.length, kChunkTokens);
  const int64_t head_size = c_.key_size * c_.value_size;

  const int64_t kept_rows = c_.keys_read ? kChunkTokens : 0, rows = key_size_ + kept_rows;
  const Scratch<float> history(chunks * heads * rows * value_size_);
  const ScratchMatrix d_states(heads * key_size_, value_size_);
  const auto state_at = [&](int64_t chunk, int64_t i) {
    return Matrix{history + (chunk * heads + i) * rows * value_size_, key_size_, value_size_};
  };
  const auto select = [&](int64_t chunk, int64_t i) {
    head_ = first + i;
    state_ = state_at(chunk, i);
    kept_ = state_.Rows(key_size_, kept_rows);
    d_state_ = d_states.Rows(i * key_size_, key_size_);
  };

  for (int64_t i = 0; i < heads; ++i) {
    select(0, i);
    const int64_t at = (s_.source * c_.heads + head_) * head_size;
    LoadState(s_.source == kNoSlot ? nullptr : c_.state.Row(s_.row, at), state_);
    LoadState(c_.d_state.OfLast(s_, head_ * head_size), d_state_);
  }
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    Seek(chunk);
    LoadReader(c_.keys, group, keys_, c_.keys_read);
    for (int64_t i = 0; i < heads; ++i) {
      select(chunk, i);
      FindUpdates();
      if (chunk + 1 == chunks) continue;
      ScaleRows(updates_, decays_.to_end, scaled_);
      Multiply(keys_.columns, scaled_, state_at(chunk + 1, i), {&state_, decays_.across});
    }
  }
  for (int64_t chunk = chunks - 1; chunk >= 0; --chunk) {
    Seek(chunk);
    LoadReader(c_.keys, group, keys_, c_.keys_read);
    LoadReader(c_.queries, group, queries_, true);
    std::fill_n(sums_.data(), SumsSize(c_), 0.0f);
    for (int64_t i = 0; i < heads; ++i) {
      select(chunk, i);
      Retreat();
    }
    if (wave.blocks == 1) {
      FinishReaders(group);
    } else if (float* to = SumsOf(wave, block, c_.chunks.FirstOf(s_) + chunk, group);
               block == 0 && wave.first_block > 0) {
      AddFloats(sums_, SumsSize(c_), to);
    } else {
      std::copy_n(sums_.data(), SumsSize(c_), to);
    }
  }
  for (int64_t i = 0; i < heads; ++i) {
    select(0, i);
    if (float* to = c_.d_state.OfFirst(s_, head_ * head_size)) StoreState(d_state_, to);
  }
}

void ChunkedBackward::AddBlocks(const Wave& wave, int64_t chunk, int64_t group) {
  float* const total = SumsOf(wave, 0, chunk, group);
  for (int64_t block = 1; block < wave.count; ++block) {
    AddFloats(SumsOf(wave, block, chunk, group), SumsSize(c_), total);
  }
  if (wave.first_block + wave.count < wave.blocks) return;
  std::copy_n(total, SumsSize(c_), sums_.data());
  s_ = c_.chunks.Owner(chunk);
  Seek(chunk - c_.chunks.FirstOf(s_));
  LoadReader(c_.keys, group, keys_, false);
  LoadReader(c_.queries, group, queries_, false);
  FinishReaders(group);
}

void ChunkedBackward::Seek(int64_t chunk) {
  position_ = chunk * kChunkTokens;
  tokens_ = std::min<int64_t>(kChunkTokens, s_.length - position_);
}

// Prefetching the next chunk amid the products gains nothing on Zen 3, and slows the delta rule.
void ChunkedBackward::LoadTokens(const Tensor& x, int64_t entry, const Matrix& to) const {
  if (!x) return ZeroOutside(to, 0, 0);
  const int64_t size = x.dims[3], stride = x.dims[2] * size;
  const void* from = x.Row(s_.row, (s_.begin + position_) * stride + entry * size);
  WidenRows(from, x.dtype, stride, tokens_, size, to.data, to.pitch);
  ZeroOutside(to, tokens_, size);
}

void ChunkedBackward::StoreTokens(const Matrix& from, const Tensor& x, int64_t entry) const {
  if (!x) return;
  const int64_t size = x.dims[3], stride = x.dims[2] * size;
  void* to = x.Row(s_.row, (s_.begin + position_) * stride + entry * size);
  NarrowRows(from.data, from.pitch, tokens_, size, x.dtype, to, stride);
}

void ChunkedBackward::LoadGates(const Tensor& x, float* to) const {
  WithFloat(x.dtype, [&]<typename T>(T*) {
    const T* from = x.Row<T>(s_.row, (s_.begin + position_) * c_.heads + head_);
    T gathered[kChunkTokens] = {};
    for (int64_t i = 0; i < tokens_; ++i) gathered[i] = from[i * c_.heads];
    Convert(gathered, kChunkTokens, to);
  });
}

void ChunkedBackward::StoreGates(const float* from, const Tensor& x) const {
  if (!x) return;
  WithFloat(x.dtype, [&]<typename T>(T*) {
    T rounded[kChunkTokens];
    Convert(from, kChunkTokens, rounded);
    T* to = x.Row<T>(s_.row, (s_.begin + position_) * c_.heads + head_);
    for (int64_t i = 0; i < tokens_; ++i) to[i * c_.heads] = rounded[i];
  });
}

void ChunkedBackward::LoadState(const void* from, const Matrix& to) const {
  if (!from) return ZeroOutside(to, 0, 0);
  const auto widen = [&](const Matrix& into, int64_t rows, int64_t columns) {
    WidenRows(from, c_.state.dtype, columns, rows, columns, into.data, into.pitch);
    ZeroOutside(into, rows, columns);
  };
  if (!c_.state_is_transposed) return widen(to, c_.key_size, c_.value_size);
  const ScratchMatrix staged(value_size_, key_size_);
  widen(staged, c_.value_size, c_.key_size);
  CopyTransposed(staged, to);
}

void ChunkedBackward::StoreState(const Matrix& from, float* to) const {
  const auto copy = [&](const Matrix& x, int64_t rows, int64_t columns) {
    NarrowRows(x.data, x.pitch, rows, columns, DType::kF32, to, columns);
  };
  if (!c_.state_is_transposed) return copy(from, c_.key_size, c_.value_size);
  const ScratchMatrix staged(value_size_, key_size_);
  CopyTransposed(from, staged);
  copy(staged, c_.value_size, c_.key_size);
}

void ChunkedBackward::LoadReader(const Tensor& x, int64_t group, const Reader& reader,
                                 bool scores) {
  LoadTokens(x, group, reader.rows);
  Prepare(reader);
  CopyTransposed(reader.rows, reader.columns);
  if (!scores) return;
  Multiply(reader.rows, keys_.columns, reader.scores, {.triangle = Triangle::kLowerResult});
}

void ChunkedBackward::FinishReaders(int64_t group) {
  const auto add = [&](const Matrix& scores, Triangle triangle, const Reader& other) {
    Multiply(scores, other.rows, d_rows_, {.plus = &d_rows_, .triangle = triangle});
  };
  CopyTransposed(of_queries_.d_columns, d_rows_);
  add(of_queries_.d_scores, Triangle::kLowerFactor, keys_);
  Unprepare(queries_, d_rows_);
  StoreTokens(d_rows_, c_.d_queries, group);

  CopyTransposed(of_keys_.d_columns, d_rows_);
  add(of_queries_.d_scores.Transposed(), Triangle::kUpperFactor, queries_);
  if (c_.keys_read) {
    // A key is both factors of its scores, and does not read its own update.
    const Matrix lower = of_keys_.d_scores, both = matches_;
    CopyTransposed(lower, both);
    AddFloats(lower.data, kChunkTokens * kChunkTokens, both.data);
    for (int i = 0; i < kChunkTokens; ++i) both[i][i] = 0;
    add(both, Triangle::kNone, keys_);
  }
  Unprepare(keys_, d_rows_);
  StoreTokens(d_rows_, c_.d_keys, group);
}

void ChunkedBackward::Mix(const Reader& reader) const {
  const Matrix scores = reader.scores, mixing = mixing_;
  mixing.ForEach([&](int64_t i, int64_t j) {
    Store(Load(scores[i] + j) * Load(decays_.between[i] + j), mixing[i] + j);
  });
}

void ChunkedBackward::ReadState(const Reader& reader, const Matrix& to) {
  Multiply(reader.rows, state_, to);
  ScaleRows(to, decays_.since_start, to);
}

// Adds `state` times `columns`, decayed, to a reader's gradient, and each decay's term to `terms`.
void ChunkedBackward::Project(const Matrix& state, const Matrix& columns, const float* decays,
                              const Reader& reader, const ReaderSums& sums, float* terms) {
  Multiply(state, columns, projected_);
  const float *projected = projected_.data, *read = reader.columns.data;
  float* const sum = sums.d_columns.data;
  Tile<1, kChunkVectors> factors, dots;
  factors.ForEach([&](Floats& factor, int, int j) { factor = Load(decays + j); });
  dots.ForEach([&](Floats& dot, int, int j) { dot = Load(terms + j); });
  for (int64_t row = 0, end = key_size_ * kChunkTokens; row < end; row += kChunkTokens) {
    dots.ForEach([&](Floats& dot, int, int j) __attribute__((always_inline)) {
      const Floats gradient = Load(projected + row + j) * factors.sums[0][j / kLanes];
      Store(Load(sum + row + j) + gradient, sum + row + j);
      dot = MulAdd(gradient, Load(read + row + j), dot);
    });
  }
  dots.ForEach([&](Floats& dot, int, int j) { Store(dot, terms + j); });
}

void ChunkedBackward::RetreatThroughOutputs(const Matrix& d_y) {
  terms_ = {};
  CopyTransposed(updates_, update_columns_);
  Multiply(keys_.rows, d_state_, d_updates_);
  ScaleRows(d_updates_, decays_.to_end, d_updates_);
  Project(d_state_, update_columns_, decays_.to_end, keys_, of_keys_, terms_.to_end);

  Mix(queries_);
  Multiply(mixing_.Transposed(), d_y, d_updates_,
           {.plus = &d_updates_, .triangle = Triangle::kUpperFactor});
  RetreatThroughReading(queries_, of_queries_, d_y);
  // Only now, since the last product hid the wait for the state.
  terms_.across = decays_.across * Dot(state_, d_state_);
  AddToStateGradient(queries_, d_y, decays_.across);
}

void ChunkedBackward::RetreatThroughReading(const Reader& reader, const ReaderSums& sums,
                                            const Matrix& d_read) {
  Multiply(d_read, update_columns_, matches_, {.triangle = Triangle::kLowerResult});
  const Matrix matches = matches_, scores = reader.scores, d_scores = sums.d_scores;
  matches.ForEach([&](int64_t i, int64_t j) {
    const Floats d_score = Load(matches[i] + j) * Load(decays_.between[i] + j);
    Store(Load(d_scores[i] + j) + d_score, d_scores[i] + j);
    float* const term = terms_.between[i] + j;
    Store(MulAdd(d_score, Load(scores[i] + j), Load(term)), term);
  });

  CopyTransposed(d_read, d_read_columns_);
  Project(state_, d_read_columns_, decays_.since_start, reader, sums, terms_.since_start);
}

void ChunkedBackward::AddToStateGradient(const Reader& reader, const Matrix& d_read, float decay) {
  ScaleRows(d_read, decays_.since_start, scaled_);
  Multiply(reader.columns, scaled_, d_state_, {&d_state_, decay});
}

}  // namespace jaxops
