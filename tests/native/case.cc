#include "case.h"

#include <fstream>
#include <type_traits>

#include "cpu/simd/convert.h"

namespace jaxops::test {
namespace {

std::string Describe(const Array& array) {
  constexpr const char* kNames[] = {"bool", "s8",  "s16", "s32", "s64",  "u8",  "u16",
                                    "u32",  "u64", "f8",  "f16", "bf16", "f32", "f64"};
  std::string sizes;
  for (const int64_t size : array.shape) sizes += (sizes.empty() ? "" : ",") + std::to_string(size);
  return array.name + "=" + kNames[static_cast<int>(array.dtype)] + "[" + sizes + "]";
}

// Writes or reads values, by one description of their layout. Every target is little-endian.
class Archive {
 public:
  Archive(const std::string& path, std::ios::openmode mode)
      : file_(path, mode | std::ios::binary), writing_(mode == std::ios::out) {
    if (!file_) throw std::runtime_error("cannot open " + path);
    file_.exceptions(std::ios::failbit | std::ios::badbit);
  }

  void operator()(auto&... values) { (Transfer(values), ...); }

 private:
  void Transfer(Case& c) {
    (*this)(c.kernel, c.tolerance, c.ints, c.floats, c.strings, c.operands, c.results);
  }
  void Transfer(Array& a) { (*this)(a.name, a.dtype, a.shape, a.bytes, a.free_axis, a.aliased); }

  template <typename T>
  void Transfer(std::map<std::string, T>& map) {
    std::vector<std::pair<std::string, T>> entries(map.begin(), map.end());
    Resize(entries);
    for (auto& [key, value] : entries) (*this)(key, value);
    map.insert(entries.begin(), entries.end());
  }

  template <typename T>
  void Transfer(std::vector<T>& items) {
    Resize(items);
    for (T& item : items) Transfer(item);
  }

  void Transfer(std::string& text) {
    Resize(text);
    TransferBytes(text.data(), text.size());
  }

  template <typename T>
    requires std::is_scalar_v<T>
  void Transfer(T& value) {
    TransferBytes(reinterpret_cast<char*>(&value), sizeof(T));
  }

  void Resize(auto& container) {
    uint64_t size = container.size();
    Transfer(size);
    container.resize(size);
  }

  void TransferBytes(char* bytes, int64_t count) {
    writing_ ? void(file_.write(bytes, count)) : void(file_.read(bytes, count));
  }

  std::fstream file_;
  const bool writing_;
};

}  // namespace

int64_t Count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::vector<float> Array::AsFloats() const {
  std::vector<float> values(Count(shape));
  Widen(bytes.data(), dtype, values.size(), values.data());
  return values;
}

std::string Case::Describe() const {
  std::string text = kernel;
  for (const Array& operand : operands) text += " " + test::Describe(operand);
  for (const auto& [name, value] : ints) text += " " + name + "=" + std::to_string(value);
  for (const auto& [name, value] : floats) text += " " + name + "=" + std::to_string(value);
  for (const auto& [name, value] : strings) text += " " + name + "=" + value;
  text += " ->";
  for (const Array& result : results) text += " " + test::Describe(result);
  return text;
}

void Save(std::vector<Case> cases, const std::string& path) { Archive(path, std::ios::out)(cases); }

std::vector<Case> Restore(const std::string& path) {
  std::vector<Case> cases;
  Archive(path, std::ios::in)(cases);
  return cases;
}

}  // namespace jaxops::test
