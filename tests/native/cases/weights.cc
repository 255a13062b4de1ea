// The kernels that read or write weights, dense or in blocks.
#include "common/ops/weights.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cases/suite.h"
#include "common/formats.h"
#include "common/ops/nvfp4.h"

namespace jaxops::test {
namespace {

constexpr const char* kFormatNames[] = {
    "q4_0",   "q4_1",   "q5_0",    "q5_1",   "q8_0",  "q2_k",    "q3_k",  "q4_k",  "q5_k", "q6_k",
    "iq4_nl", "iq4_xs", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "mxfp4", "nvfp4"};

// How a weight is stored: as floats of `dtype`, or in the blocks of `format`.
struct Storage {
  DType dtype = kU8;
  std::string format = "";
  int64_t block_size = 1, block_bytes = 0, grid_entries = 0;
  std::vector<std::string> blocks = {};  // To draw rows from.

  int64_t RowBytes(int64_t width) const { return CeilDiv(width, block_size) * block_bytes; }

  // A few blocks, sometimes ending inside one.
  int64_t Width(Builder& b) const {
    if (format.empty()) return b.Pick(kAwkwardSizes);
    const int64_t whole = block_size * b.Between(1, std::max<int64_t>(288 / block_size, 2));
    return b.OneIn(3) ? whole - b.Between(1, block_size - 1) : whole;
  }

  void AddFormat(Builder& b) const {
    b.SetString("format", format);
    if (grid_entries) b.RandomBits("grid", kU8, {grid_entries, 2});
  }

  // Adds the operand "weight", of `shape` before its rows of `width`.
  Array& AddWeight(Builder& b, Shape shape, int64_t width) const {
    shape.push_back(format.empty() ? width : RowBytes(width));
    if (format.empty()) return b.Normals("weight", dtype, shape);
    AddFormat(b);
    std::string bytes;
    while (std::ssize(bytes) < Count(shape)) bytes += blocks[b.Between(0, blocks.size() - 1)];
    return b.Input("weight", kU8, shape, bytes);
  }
};

// Random bytes reach codes that no quantiser writes. Those blocks are kept whose values are of
// ordinary size, so that none hides another's errors.
Storage Quantized(Suite& suite, const std::string& name) {
  Storage storage = WithFormat(name, [&]<typename Format>(Format) {
    return Storage{kU8, name, Format::kBlockSize, Format::kBlockBytes, Format::kGridEntries};
  });
  constexpr int64_t kCandidates = 4096;
  const int64_t size = storage.block_size, bytes = storage.block_bytes;
  const Case decoded = suite.Make("dequantize", [&](Builder& b) {
    b.RandomBits("weight", kU8, {kCandidates, bytes});
    storage.AddFormat(b);
    b.SetInt("width", size);
    b.Output("out", kF32, {kCandidates, size});
  });
  const std::vector<float> values = decoded.results[0].AsFloats();
  for (int64_t block = 0; block < kCandidates; ++block) {
    float total = 0;
    for (int64_t i = 0; i < size; ++i) total += std::abs(values[block * size + i]);
    if (total > 0.25f * size && total < 4 * size) {
      storage.blocks.push_back(decoded.operands[0].bytes.substr(block * bytes, bytes));
    }
  }
  Require(storage.blocks.size() >= 16, "too few random blocks are of ordinary size");
  return storage;
}

void MaybeAddScale(Builder& b, const Storage& storage, const Shape& shape) {
  if (storage.format.empty() || !b.OneIn(3)) return;
  const Shape ones(shape.size(), 1);
  b.Floats("scale", kF32, b.OneIn(2) ? shape : ones, [&] { return b.Uniform(0.5f, 2); });
}

// Values that bfloat16 holds, since some instruction sets round a product's activations to it.
void AddActivations(Builder& b, const Shape& shape, DType dtype) {
  b.Floats("x", dtype, shape,
           [&] { return std::bit_cast<float>(std::bit_cast<uint32_t>(b.Normal()) & 0xFFFF0000); });
}

void Interleave(Array& weight) {
  const int64_t row_bytes = weight.shape.back();
  std::string groups;
  for (int64_t first = 0; first < std::ssize(weight.bytes); first += kGroupRows * row_bytes) {
    for (int64_t at = 0; at < row_bytes; at += 4) {
      for (int row = 0; row < kGroupRows; ++row)
        groups += weight.bytes.substr(first + row * row_bytes + at, 4);
    }
  }
  weight.name = "row_groups";
  weight.bytes = groups;
  weight.shape.back() /= 4;
  weight.shape.end()[-2] /= kGroupRows;
  weight.shape.push_back(kTurnBytes);
}

void Linear(Builder& b, const Storage& storage, int64_t tokens, int64_t rows, int64_t width) {
  const DType dtype = b.FloatType();
  AddActivations(b, {tokens, width}, dtype);
  storage.AddWeight(b, {rows}, width);
  MaybeAddScale(b, storage, {rows});
  if (b.OneIn(3)) b.Normals("bias", kF32, {rows});
  b.SetInt("exact", b.OneIn(5));
  b.Output("out", dtype, {tokens, rows});
}

// Tall enough for one token to read several streams of rows at once, with a group left over.
void TallLinear(Builder& b, const Storage& storage) {
  constexpr int64_t kRows = 9 * kGroupRows, kWidth = 1024;
  AddActivations(b, {1, kWidth}, kF32);
  Interleave(storage.AddWeight(b, {kRows}, kWidth));
  MaybeAddScale(b, storage, {kRows});
  b.SetInt("exact", false);
  b.Output("out", kF32, {1, kRows});
}

void ExpertLinear(Builder& b, const Storage& storage, bool interleaved) {
  const int64_t tokens = b.Between(1, 20), rows = interleaved ? kGroupRows : b.Between(1, 20);
  const int64_t width = interleaved ? storage.block_size * 4 : storage.Width(b);
  const DType dtype = b.FloatType();
  AddActivations(b, {tokens, b.Pick({1, 2}), width}, dtype);
  b.Ints("experts", {tokens, 2}, [&] { return b.Wild(2); });
  Array& weight = storage.AddWeight(b, {3, rows}, width);
  weight.free_axis = 0;
  if (interleaved) Interleave(weight);
  MaybeAddScale(b, storage, {3, rows});
  b.SetInt("exact", b.OneIn(5));
  b.Output("out", dtype, {tokens, 2, rows});
}

void LinearBackward(Builder& b, const Storage& storage, int64_t tokens, int64_t rows, int64_t width,
                    bool with_experts = false) {
  const DType dtype = b.FloatType();
  if (with_experts) b.Ints("experts", {tokens}, [&] { return b.Wild(2); });
  b.Normals("cotangent0", dtype, {tokens, rows});
  const Shape shape = with_experts ? Shape{3, rows} : Shape{rows};
  Array& weight = storage.AddWeight(b, shape, width);
  if (with_experts) weight.free_axis = 0;
  if (!storage.format.empty() && rows == kGroupRows) Interleave(weight);
  if (width % storage.block_size == 0) MaybeAddScale(b, storage, shape);
  b.SetInt("exact", false);
  b.Output("d_x", with_experts ? kF32 : dtype, {tokens, width});
}

// Where x is rounded it is neither activated nor normed, since their last bits could change that.
void FusedLinear(Builder& b, const Storage& storage, int64_t tokens) {
  const bool dense = storage.format.empty();
  const int64_t rows = dense ? b.Between(1, 40) : kGroupRows * b.Between(1, 3);
  const int64_t width = dense ? b.Pick({1, 15, 33, 65}) : storage.block_size * b.Pick({4, 4, 8});
  const bool exact = b.SetInt("exact", dense || b.OneIn(3));
  if (exact) b.SetString("activation", b.Pick({"silu", "gelu", "gelu_tanh", "relu2"}));
  const bool gated = b.SetInt("gated", exact && b.OneIn(2)), has_residual = b.OneIn(2);
  const DType dtype = b.FloatType(), out = has_residual ? b.FloatType() : dtype;
  AddActivations(b, {tokens, gated ? 2 * width : width}, dtype);
  Array& weight = storage.AddWeight(b, {rows}, width);
  if (!dense) Interleave(weight);
  MaybeAddScale(b, storage, {rows});
  if (b.OneIn(2)) b.Normals("bias", kF32, {rows});
  if (exact && b.OneIn(2)) b.Normals("norm", b.FloatType(), {width});
  if (has_residual) b.Normals("residual", out, {tokens, rows});
  if (b.OneIn(2)) b.Bools("where", {tokens});
  b.SetFloat("eps", 1e-5);
  b.SetFloat("factor", 0.25);
  b.Output("out", out, {tokens, rows});
}

void Embed(Builder& b, const Storage& storage, DType dtype, bool interleaved) {
  const int64_t width = b.SetInt("width", interleaved ? storage.block_size * 4 : storage.Width(b));
  const int64_t rows = interleaved ? 2 * kGroupRows : 5;
  b.Ints("ids", {7}, [&] { return b.Wild(rows - 1); });
  Array& weight = storage.AddWeight(b, {rows}, width);
  weight.free_axis = 0;
  if (interleaved) Interleave(weight);
  MaybeAddScale(b, storage, {rows});
  b.Output("out", dtype, {7, width});
}

void Dequantize(Builder& b, const Storage& storage, DType dtype) {
  const int64_t rows = b.Between(1, 5), width = b.SetInt("width", storage.Width(b));
  storage.AddWeight(b, {rows}, width);
  MaybeAddScale(b, storage, {rows});
  b.Output("out", dtype, {rows, width});
}

// Runs of unlike size, among them zeros, and small integers that land on ties.
void AddValuesToQuantize(Builder& b, DType dtype, const Shape& shape) {
  float scale = 1;
  b.Floats("x", dtype, shape, [&] {
    if (b.OneIn(40)) scale = b.Pick({0.0f, 0.01f, 1.0f, 1.0f, 30.0f, kNaN});
    return std::isnan(scale) ? b.Between(-8, 8) : scale * b.Normal();
  });
}

void Quantize(Builder& b, const Storage& storage, DType dtype) {
  const int64_t rows = b.Between(1, 1024 / storage.block_size), width = storage.Width(b);
  AddValuesToQuantize(b, dtype, {rows, width});
  if (b.OneIn(3)) b.Floats("multiplier", kF32, {rows}, [&] { return b.Uniform(0.5f, 2); });
  b.SetString("format", storage.format);
  b.Output("out", kU8, {rows, storage.RowBytes(width)});
}

// Sets what both directions share, and returns the layout.
ScaleLayout AddNvfp4Settings(Builder& b, int64_t blocks, bool global_scale) {
  const int64_t rows = blocks < 6 ? b.Pick({1, 33, 129}) : b.Between(0, 3);
  if (global_scale) b.Floats("global_scale", kF32, {2}, [&] { return b.Uniform(0.01f, 2); });
  return {rows, blocks, b.SetInt("tiled", b.OneIn(2)) != 0};
}

void QuantizeNvfp4(Builder& b, DType dtype, int64_t blocks) {
  const bool flash_rt = b.OneIn(2);
  b.SetString("recipe", flash_rt ? "flash_rt" : "torchao");
  const ScaleLayout layout = AddNvfp4Settings(b, blocks, !flash_rt && b.OneIn(2));
  AddValuesToQuantize(b, dtype, {2, layout.rows, blocks * kNvfp4Block});
  b.Output("codes", kU8, {2, layout.rows, blocks * kNvfp4Block / 2});
  b.Output("scales", kF8E4M3, {2, layout.Size()});
}

void DequantizeNvfp4(Builder& b, DType dtype, int64_t blocks) {
  const ScaleLayout layout = AddNvfp4Settings(b, blocks, b.OneIn(2));
  b.RandomBits("codes", kU8, {2, layout.rows, blocks * kNvfp4Block / 2});
  b.RandomBits("scales", kF8E4M3, {2, layout.Size()});
  b.Output("values", dtype, {2, layout.rows, blocks * kNvfp4Block});
}

// Whole blocks come first: the first case with a code book must be refused if its x is made wider.
void AddProducts(Suite& suite, const Storage& storage) {
  suite.Add("linear", kRounding, [&](Builder& b) { Linear(b, storage, 1, 18, 2304); });
  for (const int64_t tokens : {0, 1, 1, 1, 2, 3, 4, 5, 7, 13, 17, 23, 34}) {
    suite.Add("linear", kRounding, [&](Builder& b) {
      const int64_t rows = tokens > 20 ? b.Pick({9, 35}) : b.Pick({1, 3, 8, 17, 33, 67});
      Linear(b, storage, tokens, rows, storage.Width(b));
    });
  }
  suite.Add("linear", kRounding, [&](Builder& b) { Linear(b, storage, 2, 3, 0); });
  suite.Add("linear", kRounding, [&](Builder& b) { Linear(b, storage, 18, 5, 2304); });
  if (storage.format == "q4_0" || storage.format == "q8_0" || storage.format == "q4_k")
    suite.Add("linear", kRounding, [&](Builder& b) { TallLinear(b, storage); });
  for (const int64_t tokens : {1, 3, 18}) {
    suite.Add("fused_linear", kRounding, [&](Builder& b) { FusedLinear(b, storage, tokens); });
  }
  for (const bool interleaved : {!storage.format.empty(), false}) {
    suite.Add("expert_linear", kRounding,
              [&](Builder& b) { ExpertLinear(b, storage, interleaved); });
  }
  suite.Add("linear_backward", kRounding,
            [&](Builder& b) { LinearBackward(b, storage, 9, kGroupRows, 512); });
  suite.Add("linear_backward", kRounding,
            [&](Builder& b) { LinearBackward(b, storage, 2, 5, storage.Width(b)); });
  suite.Add("expert_linear_backward", kRounding,
            [&](Builder& b) { LinearBackward(b, storage, 7, 3, 256, true); });
}

}  // namespace

void AddWeightCases(Suite& suite) {
  std::vector<Storage> storages;
  for (const DType dtype : kFloatTypes) storages.insert(storages.end(), 3, {dtype});
  for (const char* name : kFormatNames) storages.push_back(Quantized(suite, name));
  for (const Storage& storage : storages) {
    AddProducts(suite, storage);
    if (!storage.format.empty())
      suite.Add("embed", kExact, [&](Builder& b) { Embed(b, storage, kF32, true); });
    for (const DType dtype : kFloatTypes) {
      suite.Add("embed", kExact, [&](Builder& b) { Embed(b, storage, dtype, false); });
      if (storage.format.empty()) continue;
      suite.Add("dequantize", kExact, [&](Builder& b) { Dequantize(b, storage, dtype); });
      if (storage.grid_entries) continue;
      suite.Add("quantize", kExact, [&](Builder& b) { Quantize(b, storage, dtype); });
    }
  }
  // More tokens than one batch holds.
  suite.Add("linear", kRounding, [&](Builder& b) { Linear(b, {kF32}, 200, 3, 1030); });
  suite.Add("linear_backward", kRounding,
            [&](Builder& b) { LinearBackward(b, {kF32}, 101, 200, 9); });
  // Arm stays in float32.
  suite.Add("linear_backward", 2e-3, [&](Builder& b) {
    LinearBackward(b, Quantized(suite, "q8_0"), 7, 203, 288);
    b.SetInt("exact_gradient", false);
  });
  suite.Add("linear_backward", 2e-3, [&](Builder& b) {
    LinearBackward(b, {kF16}, 7, 203, 37);
    b.SetInt("exact_gradient", false);
  });
  // Every 16-bit float, widened and rounded.
  for (const DType from : kFloatTypes) {
    for (const DType to : kFloatTypes) {
      suite.Add("embed", kExact, [&](Builder& b) {
        const int64_t width = b.SetInt("width", 1 << 16);
        b.Ints("ids", {}, [] { return 0; });
        Array& weight = b.RandomBits("weight", from, {1, width});
        weight.free_axis = 0;
        for (int i = 0; i < width; ++i) {
          char* high = &weight.bytes[(i + 1) * SizeOf(from) - 2];
          high[0] = i, high[1] = i >> 8;
        }
        b.Output("out", to, {width});
      });
    }
  }
  for (const DType dtype : kFloatTypes) {
    for (const int64_t blocks : {0, 1, 3, 4, 5, 8, 15, 16, 17, 35}) {
      suite.Add("quantize_nvfp4", kExact, [&](Builder& b) { QuantizeNvfp4(b, dtype, blocks); });
      suite.Add("dequantize_nvfp4", kExact, [&](Builder& b) { DequantizeNvfp4(b, dtype, blocks); });
    }
  }
}

}  // namespace jaxops::test
