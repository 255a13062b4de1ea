// The backward pass of a recurrence whose state S [key_size, value_size] decays, takes in an
// update u[j] under a key k[j], and is read by a query q[i]. In a chunk, with the decays w between
// tokens, d since its start and e to its end:
//
//   y[i] = d[i] q[i] S + sum over j <= i of (q[i] . k[j]) w[i, j] u[j]
//   S    = d[last] S   + sum over j of k[j] e[j] u[j]
//
// That is Mamba-2, and the gated delta rule, whose updates depend on what their keys read. A task
// runs forwards to find the state at the start of each chunk, and then backwards.
#pragma once

#include "cpu/ops/recurrent/chunk_decays.h"
#include "cpu/ops/recurrent/gradients.h"

namespace jaxops {

struct ChunkedCall {
  const Pieces& chunks;
  int64_t heads, groups;  // The heads of a group share their queries and keys.
  int64_t key_size, value_size;
  Tensor queries, keys, d_queries, d_keys;  // [lines, width, groups, key_size]
  Tensor values, d_values, d_y;             // [lines, width, heads, value_size]
  Tensor state;
  const StateGradient& d_state;
  bool state_is_transposed;  // In the pool.
  bool keys_read;            // Whether keys read the state, as queries do.
};

// A name that starts with d_ is a gradient.
class ChunkedBackward {
 public:
  // Runs a call on tasks of the class `Kernel`, each made of `arguments`.
  template <typename Kernel, typename... Arguments>
  static void Run(const ChunkedCall& call, Threads& threads, const Arguments&... arguments);

 protected:
  // Queries or keys, as rows and as columns, and the product of each with each key.
  struct Reader {
    explicit Reader(int64_t size) : rows(kChunkTokens, size), columns(size, kChunkTokens) {}
    const ScratchMatrix rows, columns, scores{kChunkTokens, kChunkTokens};
  };
  // Their gradients, summed over some heads.
  struct ReaderSums {
    Matrix d_columns, d_scores;
  };

  explicit ChunkedBackward(const ChunkedCall& call) : c_(call) {}
  ~ChunkedBackward() = default;

  // Makes a chunk's queries or keys of the operand's rows, and takes their gradient back there.
  virtual void Prepare(const Reader&) {}
  virtual void Unprepare(const Reader&, const Matrix& /*d_rows*/) {}
  // Fills decays_ and updates_ on the way forwards, and `kept_` for the way back.
  virtual void FindUpdates() = 0;
  // Takes d_state_ to the chunk's start, and writes the gradients of the head's own operands.
  virtual void Retreat() = 0;

  // The chunk's part of x [lines, width, entries, size]. An absent tensor reads as zeros.
  void LoadTokens(const Tensor& x, int64_t entry, const Matrix& to) const;
  void StoreTokens(const Matrix& from, const Tensor& x, int64_t entry) const;
  // The head's part of x [lines, width, heads].
  void LoadGates(const Tensor& x, float* to) const;
  void StoreGates(const float* from, const Tensor& x) const;

  // mixing_ = scores w
  void Mix(const Reader& reader) const;
  // to = d reader S
  void ReadState(const Reader& reader, const Matrix& to);
  // Goes back through the state's update and the queries' reading, and fills d_updates_.
  void RetreatThroughOutputs(const Matrix& d_y);
  // Goes back through a reading, but for its parts of d_updates_ and d_state_.
  void RetreatThroughReading(const Reader& reader, const ReaderSums& sums, const Matrix& d_read);
  // d_state_ = decay d_state_ + a reading's part
  void AddToStateGradient(const Reader& reader, const Matrix& d_read, float decay);

  const ChunkedCall& c_;
  Sequence s_;
  int64_t head_, position_, tokens_;  // The chunk.

  const int64_t key_size_ = RoundUp(c_.key_size, kColumnMultiple);
  const int64_t value_size_ = RoundUp(c_.value_size, kColumnMultiple);
  Reader queries_{key_size_}, keys_{key_size_};
  const ScratchMatrix updates_{kChunkTokens, value_size_}, d_updates_{kChunkTokens, value_size_};
  const ScratchMatrix mixing_{kChunkTokens, kChunkTokens};
  Matrix state_{}, kept_{},
      d_state_{};  // `kept_` is like the updates, and only there if keys read.
  ChunkDecays decays_;
  DecayTerms terms_;

  const Scratch<float> sums_{SumsSize(c_)};
  const ReaderSums of_queries_ = SumsAt(0), of_keys_ = SumsAt(key_size_ + kChunkTokens);

 private:
  // The sums over a group's heads. Each block of heads is a task, and a few blocks run at a time,
  // so that few partial sums are held. They are added in order, whatever the number of threads.
  struct Wave {
    int64_t heads_per_block, blocks, first_block, count;
    float* sums;  // [count, chunks, groups, SumsSize]; the first also holds all earlier waves.
  };

  static int64_t SumsSize(const ChunkedCall& c) {
    return 2 * (RoundUp(c.key_size, kColumnMultiple) + kChunkTokens) * kChunkTokens;
  }
  ReaderSums SumsAt(int64_t row) const {
    float* const first = sums_ + row * kChunkTokens;
    return {{first, key_size_, kChunkTokens},
            {first + key_size_ * kChunkTokens, kChunkTokens, kChunkTokens}};
  }
  float* SumsOf(const Wave& wave, int64_t block, int64_t chunk, int64_t group) const {
    return wave.sums + ((block * c_.chunks.count() + chunk) * c_.groups + group) * SumsSize(c_);
  }

  void RunBlock(const Wave& wave, int64_t task);
  void AddBlocks(const Wave& wave, int64_t chunk, int64_t group);
  void Seek(int64_t chunk);
  void LoadReader(const Tensor& x, int64_t group, const Reader& reader, bool scores);
  void FinishReaders(int64_t group);
  void LoadState(const void* from, const Matrix& to) const;
  void StoreState(const Matrix& from, float* to) const;
  void Project(const Matrix& state, const Matrix& columns, const float* decays,
               const Reader& reader, const ReaderSums& sums, float* terms);

  const ScratchMatrix scaled_{kChunkTokens, value_size_};
  const ScratchMatrix update_columns_{value_size_, kChunkTokens};
  const ScratchMatrix d_read_columns_{value_size_, kChunkTokens};
  const ScratchMatrix projected_{key_size_, kChunkTokens}, d_rows_{kChunkTokens, key_size_};
  const ScratchMatrix matches_{kChunkTokens, kChunkTokens};
};

template <typename Kernel, typename... Arguments>
void ChunkedBackward::Run(const ChunkedCall& call, Threads& threads,
                          const Arguments&... arguments) {
  // Heads of a block share the work on queries and keys, but one sequence must make many tasks.
  constexpr int64_t kTasksPerSequence = 16, kMaxHeadsPerBlock = 4, kTasksPerThread = 2;
  const int64_t per_block = Clamp(call.heads / kTasksPerSequence, 1, kMaxHeadsPerBlock);
  const int64_t blocks = std::max<int64_t>(CeilDiv(call.heads / call.groups, per_block), 1);
  const int64_t most = std::min(blocks, CeilDiv(kTasksPerThread * threads.count(), call.groups));
  const int64_t parts = call.chunks.count() * call.groups;
  const Scratch<float> sums(blocks > 1 ? most * parts * SumsSize(call) : 0);
  for (int64_t first = 0; first < blocks; first += most) {
    const Wave wave{per_block, blocks, first, std::min(most, blocks - first), sums};
    threads.ForEach(call.chunks.sequences().size() * call.groups * wave.count,
                    [&](int64_t task) { Kernel(call, arguments...).RunBlock(wave, task); });
    if (blocks == 1) break;
    threads.ForRanges(parts, SumsSize(call), [&](int64_t i, int64_t end) {
      Kernel kernel(call, arguments...);
      for (; i < end; ++i) kernel.AddBlocks(wave, i / call.groups, i % call.groups);
    });
  }
  call.d_state.Finish(threads);
}

}  // namespace jaxops
