// Float arithmetic, comparisons and conversions.
#include <cfenv>
#include <cfloat>
#include <cmath>
#include <limits>

#include "ptx/operations.h"

namespace ptx {
namespace {

uint32_t ToHalf(float x) { return x != x ? 0x7FFF : std::bit_cast<uint16_t>(_Float16(x)); }

uint32_t ToBFloat16(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Saturates. NaN gives 0, but the top bit alone in 64 bits.
template <typename T>
T ToInteger(double whole) {
  using Limits = std::numeric_limits<T>;
  if (whole != whole) return sizeof(T) == 8 ? T(uint64_t{1} << 63) : 0;
  if (whole >= double(Limits::max())) return Limits::max();
  return whole <= double(Limits::min()) ? Limits::min() : T(whole);
}

float Flushed(float x) { return std::abs(x) < FLT_MIN ? std::copysign(0.0f, x) : x; }

// A NaN loses to a number, and -0 to +0.
float Larger(float a, float b) { return b != b || a > b || (a == b && !std::signbit(a)) ? a : b; }

// The bits of a GPU's approximations are not published, so these are off by an arbitrary unit in
// the last place. Powers of two, which a GPU gets exactly, are left alone.
float Approximate(float exact) {
  const uint32_t bits = std::bit_cast<uint32_t>(exact);
  if (!std::isnormal(exact) || bits << 9 == 0) return exact;
  return std::bit_cast<float>(bits + (bits * 0x9E3779B1 >> 16) % 3 - 1);
}

template <int kRounding, typename Function>
Operation Rounded(Function function) {
  static const Execute execute = Lanewise(function).execute;
  return {[](const Instruction& instruction, Warp& warp, Mask lanes) {
    std::fesetround(kRounding);
    execute(instruction, warp, lanes);
    std::fesetround(FE_TONEAREST);
  }};
}

template <typename T>
void AddBasics(Operations& all, const std::string& type) {
  all["add" + type] = all["add.rn" + type] = Lanewise([](T a, T b) { return a + b; });
  all["sub" + type] = all["sub.rn" + type] = Lanewise([](T a, T b) { return a - b; });
  all["mul" + type] = all["mul.rn" + type] = Lanewise([](T a, T b) { return a * b; });
}

void AddArithmetic(Operations& all) {
  AddBasics<float>(all, ".f32");
  AddBasics<double>(all, ".f64");
  const auto fma = [](float a, float b, float c) { return std::fma(a, b, c); };
  all["fma.rn.f32"] = Lanewise(fma);
  all["fma.rm.f32"] = Rounded<FE_DOWNWARD>(fma);
  all["fma.rp.f32"] = Rounded<FE_UPWARD>(fma);
  all["add.rz.f32"] = Rounded<FE_TOWARDZERO>([](float a, float b) { return a + b; });
  all["div.rn.f32"] = Lanewise([](float a, float b) { return a / b; });
  all["rcp.rn.f32"] = Lanewise([](float a) { return 1 / a; });
  all["abs.f32"] = Lanewise([](float a) { return std::abs(a); });
  all["neg.f32"] = Lanewise([](float a) { return -a; });
  all["copysign.f32"] = Lanewise([](float sign, float a) { return std::copysign(a, sign); });
  all["max.f32"] = Lanewise([](float a, float b) { return Larger(a, b); });
  all["min.f32"] = Lanewise([](float a, float b) { return -Larger(-a, -b); });
  all["max.NaN.f32"] =
      Lanewise([](float a, float b) { return std::isunordered(a, b) ? NAN : Larger(a, b); });
  all["sub.f16x2"] = Lanewise([](uint32_t a, uint32_t b) {
    return ToHalf(FromHalf(a >> 16) - FromHalf(b >> 16)) << 16 | ToHalf(FromHalf(a) - FromHalf(b));
  });

  all["div.approx.f32"] = Lanewise(
      [](float a, float b) { return a * (std::abs(b) > 0x1p126f ? 0 : Approximate(1 / b)); });
  all["rcp.approx.ftz.f32"] =
      Lanewise([](float a) { return Flushed(Approximate(1 / Flushed(a))); });
  all["rsqrt.approx.f32"] = Lanewise([](float a) { return Approximate(1 / std::sqrt(a)); });
  all["ex2.approx.f32"] = Lanewise([](float a) { return Approximate(std::exp2(a)); });
  all["ex2.approx.ftz.f32"] = Lanewise([](float a) { return Flushed(Approximate(std::exp2(a))); });
}

// Those that end in "u" also hold if either side is NaN.
void AddComparisons(Operations& all) {
  all["setp.eq.f32"] = Lanewise([](float a, float b) { return a == b; });
  all["setp.lt.f32"] = Lanewise([](float a, float b) { return a < b; });
  all["setp.le.f32"] = Lanewise([](float a, float b) { return a <= b; });
  all["setp.gt.f32"] = Lanewise([](float a, float b) { return a > b; });
  all["setp.ge.f32"] = Lanewise([](float a, float b) { return a >= b; });
  all["setp.neu.f32"] = Lanewise([](float a, float b) { return a != b; });
  all["setp.ltu.f32"] = Lanewise([](float a, float b) { return !(a >= b); });
  all["setp.leu.f32"] = Lanewise([](float a, float b) { return !(a > b); });
  all["setp.gtu.f32"] = Lanewise([](float a, float b) { return !(a <= b); });
  all["setp.geu.f32"] = Lanewise([](float a, float b) { return !(a < b); });
  all["setp.nan.f32"] = Lanewise([](float a, float b) { return std::isunordered(a, b); });
}

void AddConversions(Operations& all) {
  all["cvt.f32.f16"] = Lanewise([](uint16_t a) { return FromHalf(a); });
  all["cvt.f64.f32"] = Lanewise([](float a) { return double(a); });
  all["cvt.rn.f32.f64"] = Lanewise([](double a) { return float(a); });
  all["cvt.rn.f16.f32"] = Lanewise([](float a) { return ToHalf(a); });
  all["cvt.rn.bf16.f32"] = Lanewise([](float a) { return ToBFloat16(a); });
  all["cvt.rn.f16x2.f32"] = Lanewise([](float a, float b) { return ToHalf(a) << 16 | ToHalf(b); });
  all["cvt.rn.bf16x2.f32"] =
      Lanewise([](float a, float b) { return ToBFloat16(a) << 16 | ToBFloat16(b); });
  all["cvt.sat.f32.f32"] = Lanewise([](float a) { return a > 1 ? 1 : a > 0 ? a : 0; });

  all["cvt.rn.f32.s16"] = Lanewise([](int16_t a) { return float(a); });
  all["cvt.rn.f32.u16"] = Lanewise([](uint16_t a) { return float(a); });
  all["cvt.rn.f32.s32"] = Lanewise([](int32_t a) { return float(a); });
  all["cvt.rn.f32.u32"] = Lanewise([](uint32_t a) { return float(a); });
  all["cvt.rn.f32.u64"] = Lanewise([](uint64_t a) { return float(a); });
  all["cvt.rn.f64.u64"] = Lanewise([](uint64_t a) { return double(a); });

  all["cvt.rni.s32.f32"] = Lanewise([](float a) { return ToInteger<int32_t>(std::rint(a)); });
  all["cvt.rni.u64.f32"] = Lanewise([](float a) { return ToInteger<uint64_t>(std::rint(a)); });
  all["cvt.rpi.u64.f32"] = Lanewise([](float a) { return ToInteger<uint64_t>(std::ceil(a)); });
  all["cvt.rzi.u64.f64"] = Lanewise([](double a) { return ToInteger<uint64_t>(std::trunc(a)); });
}

}  // namespace

void AddFloats(Operations& all) {
  AddArithmetic(all);
  AddComparisons(all);
  AddConversions(all);
}

}  // namespace ptx
