// Typed views of XLA's buffers. They are plain data, so a GPU kernel takes them by value.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define JAXOPS_HOST_DEVICE __host__ __device__
#else
#define JAXOPS_HOST_DEVICE
#endif

namespace jaxops {

enum class DType : uint8_t {
  kBool,
  kS8,
  kS16,
  kS32,
  kS64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF8E4M3,
  kF16,
  kBF16,
  kF32,
  kF64,
  kOther,
};

JAXOPS_HOST_DEVICE constexpr int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kS64:
    case DType::kU64:
    case DType::kF64:
      return 8;
    case DType::kS32:
    case DType::kU32:
    case DType::kF32:
      return 4;
    case DType::kS16:
    case DType::kU16:
    case DType::kF16:
    case DType::kBF16:
      return 2;
    default:
      return 1;
  }
}

// A set of dtypes.
class DTypes {
 public:
  constexpr DTypes(DType dtype) : bits_(1u << static_cast<int>(dtype)) {}
  constexpr bool Has(DType dtype) const { return bits_ & DTypes(dtype).bits_; }
  constexpr DTypes operator|(DTypes other) const {
    other.bits_ |= bits_;
    return other;
  }

 private:
  uint32_t bits_;
};

constexpr DTypes operator|(DType a, DType b) { return DTypes(a) | b; }
constexpr DTypes kFloats = DType::kF32 | DType::kBF16 | DType::kF16;

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Calls `f` with a null pointer to the element type of `dtype`, which is one of kFloats.
template <typename F>
decltype(auto) WithFloat(DType dtype, F&& f) {
  if (dtype == DType::kF16) return f(static_cast<Half*>(nullptr));
  if (dtype == DType::kBF16) return f(static_cast<BFloat16*>(nullptr));
  return f(static_cast<float*>(nullptr));
}

JAXOPS_HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAXOPS_HOST_DEVICE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
JAXOPS_HOST_DEVICE constexpr int64_t Clamp(int64_t x, int64_t low, int64_t high) {
  return x < low ? low : x > high ? high : x;
}

// Finds the entry of an operand that a row of the call uses, when its leading dimensions are
// broadcast against the rows. Each term is a run of neighbouring dimensions that it does have.
struct RowMap {
  static constexpr int kMaxTerms = 4;
  bool per_row = true;
  int terms = 0;
  int64_t period[kMaxTerms] = {};  // Innermost first: the rows that share an index of this term.
  int64_t size[kMaxTerms] = {};

  JAXOPS_HOST_DEVICE int64_t operator()(int64_t row) const {
    if (per_row) return row;
    int64_t entry = 0, stride = 1;
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Its divisions would be most of a kernel's code.
#endif
    for (int i = 0; i < terms; ++i) {
      entry += row / period[i] % size[i] * stride;
      stride *= size[i];
    }
    return entry;
  }
};

// An operand or result whose dtype and shape have been checked.
struct Tensor {
  static constexpr int kMaxCoreRank = 5;
  bool present = false;
  DType dtype = DType::kOther;
  int8_t rank = 0;  // Of the core.
  char* data = nullptr;
  int64_t dims[kMaxCoreRank] = {};  // The core: what follows the rows.
  int64_t row_size = 0;             // Elements in the core.
  RowMap map;

  JAXOPS_HOST_DEVICE explicit operator bool() const { return present; }

  // The address of element `index` of the core that belongs to `row`.
  template <typename T = void>
  JAXOPS_HOST_DEVICE T* Row(int64_t row, int64_t index = 0) const {
    return reinterpret_cast<T*>(data + (map(row) * row_size + index) * SizeOf(dtype));
  }

  // How many neighbouring rows, of `rows`, use the same entry.
  int64_t SharedRun(int64_t rows) const {
    return map.per_row ? 1 : map.terms ? map.period[0] : rows;
  }
};

}  // namespace jaxops
