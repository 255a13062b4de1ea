#include "common/ops/top_k.h"

#include <limits>

#include "cpu/ops/select/selector.h"
#include "cpu/ops/select/short_rows.h"
#include "cpu/simd/int8.h"

namespace jaxops {
namespace {

// Maps the bits of an entry, read as the signed integer T, to a T that is larger for a better
// entry.
template <typename T>
struct Order {
  using Limits = std::numeric_limits<T>;
  T flip_if_negative = 0, flip = 0;
  // On the CPU, lax.top_k sees only the sign of a bfloat16 NaN, so the keys past the infinities
  // merge.
  T limit = Limits::max();

  Order(DType dtype, bool largest) {
    constexpr DTypes kUnsigned = DType::kU8 | DType::kU16 | DType::kU32 | DType::kU64;
    if (kFloats.Has(dtype)) flip_if_negative = Limits::max();
    if (kUnsigned.Has(dtype)) flip = Limits::min();
    if (!largest) flip = ~flip;
    if (dtype == DType::kBF16) limit = WorstBits(dtype, false) + 1;
  }

  // `V` is T or a vector of T.
  template <typename V>
  JAXOPS_INLINE V Key(V bits) const {
    return bits ^ ((bits >> Limits::digits) & flip_if_negative) ^ flip;
  }
};

// Hardware prefetchers stop at the end of each page.
JAXOPS_INLINE void PrefetchAhead(const void* at) {
  FetchLine(reinterpret_cast<uintptr_t>(at) + 4096);
}

template <typename T>
struct RowOf {
  static constexpr int64_t kStep = kVectorBytes / sizeof(T);
  // Starts with kLanes entries. POWER has no vectors of under 16 bytes.
  using Narrow = Vector<T, std::max<int>(kLanes * sizeof(T), 16)>;
  const T* entries;
  Order<T> order;

  JAXOPS_INLINE static Narrow LoadNarrow(const T* from) {
    if constexpr (kLanes * sizeof(T) >= 16) {
      return LoadBits<Narrow>(from);
    } else {
      using Word = std::conditional_t<kLanes * sizeof(T) == 8, uint64_t, uint32_t>;
      return (Narrow)(LoadBits<Word>(from) + Vector<Word, 16>{});
    }
  }

  JAXOPS_INLINE Ints Keys(int64_t i, AllLanes) const {
    return Widened(order.Key(LoadNarrow(entries + i)));
  }

  Ints Keys(int64_t i, FirstLanes lanes) const {
    Narrow bits = {};
    std::memcpy(&bits, entries + i, lanes.count * sizeof(T));
    return Widened(order.Key(bits));
  }

  // In the entries' own width, so 16-bit rows take half the time of 32-bit ones.
  JAXOPS_INLINE Ints Maxima(int64_t first, int64_t steps) const {
    const Vector<T> least = Vector<T>{} + std::numeric_limits<T>::min();
    const auto keys_of = [&](int64_t step) {
      const T* at = entries + first + step * kStep;
      PrefetchAhead(at);
      return order.Key(LoadBits<Vector<T>>(at));
    };
    T best[kStep];
    StoreBits(MaxOver(steps, least, keys_of), best);
    Narrow folded = LoadNarrow(best);
    JAXOPS_UNROLL
    for (int i = kLanes; i < kStep; i += kLanes) folded = Max(folded, LoadNarrow(best + i));
    return Widened(folded);
  }

  JAXOPS_INLINE Ints Widened(Narrow keys) const {
    if constexpr (sizeof(T) == 4) {
      return keys;
    } else if constexpr (sizeof(T) == 1) {
      return (Ints)((Uints)LoadInt8(reinterpret_cast<const int8_t*>(&keys)) << 16);
    } else {
      const Narrow limit = Narrow{} + order.limit, shorts = Max(Min(keys, limit), ~limit);
      // A bfloat16 load is the SIMD layer's way to put 16 bits at the top of each lane.
      return (Ints)Load(reinterpret_cast<const BFloat16*>(&shorts));
    }
  }
};

// Writes the indices of the best `k` of `n` entries.
template <typename T>
void Select(const T* entries, int64_t n, int64_t k, Order<T> order, bool sorted, Selector& selector,
            const Threads* helpers, int32_t* out) {
  selector.Scan(RowOf<T>{entries, order}, n, k, helpers);
  if (!sorted) selector.Keep(k);
  std::copy_n(sorted ? selector.Sorted(k) : selector.indices(), k, out);
}

// 64-bit keys do not fit the lanes. They pass a bar that rises whenever a buffer fills.
void Select(const int64_t* entries, int64_t n, int64_t k, Order<int64_t> order, bool sorted,
            Selector&, const Threads*, int32_t* out) {
  struct Entry {
    int64_t key, index;
    bool operator<(const Entry& other) const {
      return key != other.key ? key > other.key : index < other.index;
    }
  };
  const int64_t capacity = std::min(2 * k + 256, n);
  const Scratch<Entry> best(capacity);
  int64_t count = 0, bar = 0;
  for (int64_t i = 0; i < n; ++i) {
    const int64_t key = order.Key(entries[i]);
    if (i >= capacity && key <= bar) continue;
    best[count++] = {key, i};
    if (count < capacity) continue;
    std::nth_element(best + 0, best + (k - 1), best + count);
    bar = best[k - 1].key;
    count = k;
  }
  std::nth_element(best + 0, best + (k - 1), best + count);
  if (sorted) std::sort(best + 0, best + k);
  for (int64_t i = 0; i < k; ++i) out[i] = best[i].index;
}

void QuietNaNs(int16_t* bfloat16s, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if ((bfloat16s[i] & 0x7FFF) > 0x7F80) bfloat16s[i] = (bfloat16s[i] & 0x8000) | 0x7FC0;
  }
}

// Writes the values of a row's first `k` indices, and fills the places that are left over.
template <typename T>
void Finish(const TopKArgs& args, int64_t row, int64_t k) {
  const T* entries = args.x.Row<T>(row);
  T* values = args.values.Row<T>(row);
  int32_t* indices = args.indices.Row<int32_t>(row);
  for (int64_t i = 0; i < k; ++i) values[i] = entries[indices[i]];
  if constexpr (sizeof(T) == 2) {
    if (args.x.dtype == DType::kBF16) QuietNaNs(values, k);
  }
  if (k == args.k) return;
  std::fill(values + k, values + args.k, static_cast<T>(WorstBits(args.x.dtype, args.largest)));
  std::fill(indices + k, indices + args.k, -1);
}

// Up to kLanes whole rows from `first`.
template <typename T>
void SelectInShortRows(const TopKArgs& args, Order<T> order, int64_t first) {
  const int rows = std::min<int64_t>(kLanes, args.rows - first);
  Ints columns[kMaxShortRow], places[kMaxShortK];
  ForEachVector(args.n, [&](int64_t i, auto lanes) {
    Ints square[kLanes];
    JAXOPS_UNROLL
    for (int r = 0; r < kLanes; ++r) {
      const T* entries =
          reinterpret_cast<const T*>(args.x.data) + (first + std::min(r, rows - 1)) * args.n;
      square[r] = RowOf<T>{entries, order}.Keys(i, lanes);
    }
    Transpose(square);
    std::copy_n(square, kLanes, columns + i);
  });
  WithConstant<kMaxShortK>(args.k, [&](auto k) { BestOfColumns<k>(columns, args.n, places); });
  for (int r = 0; r < rows; ++r) {
    int32_t* indices = args.indices.Row<int32_t>(first + r);
    for (int64_t j = 0; j < args.k; ++j) indices[j] = places[j][r];
    Finish<T>(args, first + r, args.k);
  }
}

template <typename T>
void TopKOf(const TopKArgs& args, const Threads& threads) {
  const Order<T> order(args.x.dtype, args.largest);
  if constexpr (sizeof(T) < 8) {
    if (args.sorted && !args.lengths && args.n <= kMaxShortRow && args.k <= kMaxShortK &&
        args.rows >= kLanes / 2) {
      return threads.ForRanges(CeilDiv(args.rows, kLanes), kLanes * args.n,
                               [&](int64_t begin, int64_t end) {
                                 for (int64_t i = begin; i < end; ++i)
                                   SelectInShortRows(args, order, i * kLanes);
                               });
    }
  }
  // A shorter row is read in the time that waking a thread takes.
  constexpr int64_t kMinSharedRowBytes = 1 << 20;
  const bool share_row =
      args.rows == 1 && args.Length(0) * SizeOf(args.x.dtype) >= kMinSharedRowBytes;
  threads.ForRanges(args.rows, args.n / 4 + 16 * args.k, [&](int64_t begin, int64_t end) {
    Selector selector(sizeof(T) < 8 ? args.n : 0);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t n = args.Length(row), k = std::min(args.k, n);
      if (k > 0) {
        Select(args.x.Row<T>(row), n, k, order, args.sorted, selector,
               share_row ? &threads : nullptr, args.indices.Row<int32_t>(row));
      }
      Finish<T>(args, row, k);
    }
  });
}

void TopK(Call& call, Threads& threads) {
  const TopKArgs args = ReadTopKArgs(call);
  if (args.rows == 0 || args.k == 0) return;
  switch (SizeOf(args.x.dtype)) {
    case 1:
      return TopKOf<int8_t>(args, threads);
    case 2:
      return TopKOf<int16_t>(args, threads);
    case 4:
      return TopKOf<int32_t>(args, threads);
    default:
      return TopKOf<int64_t>(args, threads);
  }
}

JAXOPS_HANDLER("top_k", TopK);

}  // namespace
}  // namespace jaxops
