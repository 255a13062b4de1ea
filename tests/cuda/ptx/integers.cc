// Integer arithmetic, bits, predicates and moves.
#include <algorithm>

#include "ptx/operations.h"

namespace ptx {
namespace {

using u32 = uint32_t;
using u64 = uint64_t;

template <typename T>
T Divisor(T b) {
  if (b == 0) throw Fault("a division by zero");
  return b;
}

template <typename T>
void AddTyped(Operations& all, const std::string& type) {
  constexpr u32 kBits = 8 * sizeof(T);
  all["min" + type] = Lanewise([](T a, T b) { return std::min(a, b); });
  all["max" + type] = Lanewise([](T a, T b) { return std::max(a, b); });
  all["div" + type] = Lanewise([](T a, T b) { return a / Divisor(b); });
  all["rem" + type] = Lanewise([](T a, T b) { return a % Divisor(b); });
  all["shr" + type] =
      Lanewise([](T a, u32 n) { return n < kBits ? a >> n : a >> (kBits - 1) >> 1; });
  all["setp.eq" + type] = Lanewise([](T a, T b) { return a == b; });
  all["setp.ne" + type] = Lanewise([](T a, T b) { return a != b; });
  all["setp.lt" + type] = Lanewise([](T a, T b) { return a < b; });
  all["setp.le" + type] = Lanewise([](T a, T b) { return a <= b; });
  all["setp.gt" + type] = Lanewise([](T a, T b) { return a > b; });
  all["setp.ge" + type] = Lanewise([](T a, T b) { return a >= b; });
  if constexpr (kBits < 64) {
    all["mul.wide" + type] = Lanewise([](T a, T b) { return u64(a) * u64(b); });
    all["mad.wide" + type] = Lanewise([](T a, T b, u64 c) { return u64(a) * u64(b) + c; });
    all["mul.hi" + type] = Lanewise([](T a, T b) { return u64(a) * u64(b) >> kBits; });
  } else {
    all["mul.hi" + type] = Lanewise([](T a, T b) { return u64((unsigned __int128)a * b >> 64); });
  }
}

// The low bits of these results depend only on the low bits of their operands.
void AddSizeless(Operations& all) {
  for (const std::string type : {".s16", ".u16", ".s32", ".u32", ".s64", ".u64"}) {
    all["add" + type] = Lanewise([](u64 a, u64 b) { return a + b; });
    all["sub" + type] = Lanewise([](u64 a, u64 b) { return a - b; });
    all["neg" + type] = Lanewise([](u64 a) { return -a; });
    all["mul.lo" + type] = Lanewise([](u64 a, u64 b) { return a * b; });
    all["mad.lo" + type] = Lanewise([](u64 a, u64 b, u64 c) { return a * b + c; });
  }
  for (const std::string type : {".pred", ".b16", ".b32", ".b64"}) {
    all["and" + type] = Lanewise([](u64 a, u64 b) { return a & b; });
    all["or" + type] = Lanewise([](u64 a, u64 b) { return a | b; });
    all["xor" + type] = Lanewise([](u64 a, u64 b) { return a ^ b; });
    all["not" + type] = Lanewise([](u64 a) { return ~a; });
  }
  for (const std::string bits : {"16", "32", "64"}) {
    all["shl.b" + bits] = Lanewise([](u64 a, u32 n) { return n < 64 ? a << n : 0; });
    all["setp.eq.b" + bits] = all.at("setp.eq.u" + bits);
    all["setp.ne.b" + bits] = all.at("setp.ne.u" + bits);
    for (const std::string kind : {".b", ".s", ".u", ".f"}) {
      all["mov" + kind + bits] = Lanewise([](u64 a) { return a; });
      all["selp" + kind + bits] = Lanewise([](u64 a, u64 b, u64 p) { return p & 1 ? a : b; });
    }
  }
  all["mov.pred"] = all.at("mov.b32");
}

// The narrower of the two types says which bits are kept, and how they are extended.
void AddConversions(Operations& all) {
  const auto extend = []<typename T>(T) { return Lanewise([](T a) { return a; }); };
  const struct {
    std::string name;
    int bytes;
    Operation extend;
  } types[] = {
      {".s8", 1, extend(int8_t())},   {".u8", 1, extend(uint8_t())},
      {".s16", 2, extend(int16_t())}, {".u16", 2, extend(uint16_t())},
      {".s32", 4, extend(int32_t())}, {".u32", 4, extend(u32())},
      {".s64", 8, extend(u64())},     {".u64", 8, extend(u64())},
  };
  for (const auto& to : types) {
    for (const auto& from : types) {
      all["cvt" + to.name + from.name] = (from.bytes < to.bytes ? from : to).extend;
    }
  }
}

template <int kHalfBits>
void Unpack(const Instruction& instruction, Warp& warp, Mask lanes) {
  warp.ForEach(lanes, [&](int lane) {
    const u64 whole = warp[instruction.operands[2]][lane];
    warp[instruction.operands[0]][lane] = whole;
    warp[instruction.operands[1]][lane] = whole >> kHalfBits;
  });
}

u64 LowBits(int count) { return count < 64 ? (u64{1} << count) - 1 : ~u64{0}; }

// Each nibble of `selectors` picks one of eight bytes, or with its top bit, that byte's sign.
u32 Permute(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const u32 byte = (selectors & 4 ? high : low) >> 8 * (selectors & 3) & 0xFF;
    result |= (selectors & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

void AddBits(Operations& all) {
  all["mov.b32 pack"] = Lanewise([](uint16_t low, u32 high) { return high << 16 | low; });
  all["mov.b64 pack"] = Lanewise([](u32 low, u64 high) { return high << 32 | low; });
  all["mov.b32 unpack"] = {Unpack<16>};
  all["mov.b64 unpack"] = {Unpack<32>};
  all["popc.b32"] = Lanewise([](u32 a) { return std::popcount(a); });
  all["clz.b32"] = Lanewise([](u32 a) { return std::countl_zero(a); });
  all["bfind.shiftamt.u32"] = Lanewise([](u32 a) { return a ? std::countl_zero(a) : -1; });
  all["brev.b32"] = Lanewise([](u32 a) {
    u32 reversed = 0;
    for (int i = 0; i < 32; ++i) reversed = reversed << 1 | (a >> i & 1);
    return reversed;
  });
  all["bfe.u32"] = Lanewise([](u32 a, uint8_t start, uint8_t length) {
    return start < 32 ? a >> start & LowBits(length) : 0;
  });
  all["bfi.b32"] = all["bfi.b64"] = Lanewise([](u64 field, u64 a, uint8_t start, uint8_t length) {
    return start < 64 ? (a & ~(LowBits(length) << start)) | (field & LowBits(length)) << start : a;
  });
  all["shf.r.wrap.b32"] =
      Lanewise([](u32 low, u64 high, u32 n) { return (high << 32 | low) >> n % 32; });
  all["prmt.b32"] = Lanewise([](u32 low, u32 high, u32 how) { return Permute(low, high, how); });
  all["dp4a.u32.s32"] = Lanewise([](u32 a, u32 b, u32 sum) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(a >> shift) * int8_t(b >> shift);
    return sum;
  });
}

}  // namespace

void AddIntegers(Operations& all) {
  AddTyped<int16_t>(all, ".s16");
  AddTyped<uint16_t>(all, ".u16");
  AddTyped<int32_t>(all, ".s32");
  AddTyped<u32>(all, ".u32");
  AddTyped<int64_t>(all, ".s64");
  AddTyped<u64>(all, ".u64");
  all["abs.s32"] = Lanewise([](int32_t a) { return a < 0 ? -u32(a) : u32(a); });
  AddSizeless(all);
  AddConversions(all);
  AddBits(all);
}

}  // namespace ptx
