#include "npy.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>
#include <optional>

#include "base/error.h"
#include "base/half.h"
#include "base/tensor.h"
#include "base/text.h"

namespace gatefuse::cli {
namespace {

constexpr std::string_view magic = "\x93NUMPY";
constexpr size_t max_header_bytes = 65535;
constexpr size_t max_axes = 3;
constexpr bool big_endian_host = std::endian::native == std::endian::big;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(Status::bad_file, printable(join_text(parts...)));
}

struct Header {
  std::string_view type;
  bool fortran_order = false;
  std::vector<int64_t> shape;
};

// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }.
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : rest_(text) {}

  Header parse() {
    std::optional<std::string_view> type;
    std::optional<bool> fortran_order;
    std::optional<std::vector<int64_t>> shape;
    expect("{");
    while (!accept("}")) {
      const std::string_view key = quoted();
      expect(":");
      if (key == "descr" && !type) {
        if (accept("[")) refuse("expected an array of floats, got one of records");
        type = quoted();
      } else if (key == "fortran_order" && !fortran_order) {
        fortran_order = accept("True");
        if (!*fortran_order) expect("False");
      } else if (key == "shape" && !shape) {
        shape = tuple();
      } else {
        refuse("the header has an unknown or repeated key '", key.substr(0, 40), "'");
      }
      if (!accept(",") && !rest_.starts_with('}')) expect("}");
    }
    skip_space();
    if (!rest_.empty()) refuse("the header goes on after its closing brace");
    if (!type || !fortran_order || !shape) refuse("the header lacks one of descr, fortran_order and shape");
    return {*type, *fortran_order, *shape};
  }

 private:
  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token))
      refuse("the header is malformed: expected ", token, " at '", rest_.substr(0, 20), "'");
  }

  std::string_view quoted() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::string_view text = rest_.substr(0, rest_.find(quote));
    rest_.remove_prefix(text.size());
    expect(quote);
    return text;
  }

  std::vector<int64_t> tuple() {
    std::vector<int64_t> sizes;
    expect("(");
    while (!accept(")")) {
      if (sizes.size() == max_axes) refuse("expected the shape [H], [T, H] or [B, T, H], got more axes");
      int64_t size = -1;
      const char* end = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size).ptr;
      if (size < 0) refuse("the header is malformed: expected a size at '", rest_.substr(0, 24), "'");
      rest_.remove_prefix(end - rest_.data());
      sizes.push_back(size);
      accept("L");  // Python 2 marked its long integers
      if (!accept(",") && !rest_.starts_with(')')) expect(")");
    }
    return sizes;
  }

  std::string_view rest_;
};

uint64_t read_unsigned(std::string_view bytes, bool big_endian) {
  uint64_t value = 0;
  for (size_t index = 0; index < bytes.size(); ++index) {
    value = value << 8 | static_cast<uint8_t>(bytes[big_endian ? index : bytes.size() - 1 - index]);
  }
  return value;
}

float read_value(std::string_view bytes, bool big_endian) {
  const uint64_t bits = read_unsigned(bytes, big_endian);
  if (bytes.size() == 2) return half_to_float(static_cast<uint16_t>(bits));
  if (bytes.size() == 4) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  const auto value = std::bit_cast<double>(bits);
  if (std::isfinite(value) && std::abs(value) > std::numeric_limits<float>::max()) {
    refuse("the value ", value, " does not fit a float32");
  }
  return static_cast<float>(value);
}

void check_magic(std::string_view file) {
  if (file.starts_with(magic)) return;
  if (file.empty()) refuse("the file is empty");
  const char* advice = "; write one array with numpy.save";
  if (file.starts_with("PK")) refuse("this is a zip archive, such as .npz or .pt, not a .npy file", advice);
  if (file.starts_with('\x80')) refuse("this is a pickle, not a .npy file", advice);
  if (file.starts_with("GGUF")) refuse("this is a GGUF file, not a .npy file");
  if (file.starts_with("version https://git-lfs")) refuse("this is a Git LFS pointer, not a .npy file");
  refuse("this is not a .npy file", advice);
}

// Removes the header from the front of the file.
std::string_view take_header(std::string_view& file) {
  const auto take = [&](size_t count) {
    if (file.size() < count) refuse("the file ends inside its header");
    const std::string_view front = file.substr(0, count);
    file.remove_prefix(count);
    return front;
  };
  take(magic.size());
  const uint64_t major = read_unsigned(take(1), false);
  const uint64_t minor = read_unsigned(take(1), false);
  if (major < 1 || major > 3 || minor != 0) {
    refuse("expected .npy version 1.0, 2.0 or 3.0, got ", major, ".", minor);
  }
  const uint64_t length = read_unsigned(take(major == 1 ? 2 : 4), false);
  if (length > max_header_bytes) refuse("expected a header of at most 65535 bytes, got ", length);
  return take(length);
}

size_t value_bytes(std::string_view type) {
  const std::string_view kind = type.substr(type.find_first_of("<>=|") == 0 ? 1 : 0);
  if (kind != "f2" && kind != "f4" && kind != "f8") {
    refuse("expected float16, float32 or float64, got the type '", type.substr(0, 40),
           "'; convert it with .astype('float32')");
  }
  return kind[1] - '0';
}

void check_size(const Header& header, size_t width, size_t actual) {
  // An empty axis must not excuse the others, which are multiplied later.
  auto bytes = static_cast<int64_t>(width);
  for (const int64_t size : header.shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      refuse("the shape ", shape_text(header.shape), " is too large");
    }
  }
  if (std::ranges::count(header.shape, 0) != 0) bytes = 0;
  if (static_cast<uint64_t>(bytes) != actual) {
    refuse(
        "expected ", bytes, " bytes of data for the shape ", shape_text(header.shape), ", got ", actual,
        actual < static_cast<uint64_t>(bytes) ? ": the file is cut short" : ": does it hold several arrays?");
  }
}

}  // namespace

NpyArray parse_npy(std::span<const std::byte> bytes) {
  std::string_view file(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  check_magic(file);
  const Header header = HeaderParser(take_header(file)).parse();
  const size_t width = value_bytes(header.type);
  if (header.shape.empty()) refuse("expected the shape [H], [T, H] or [B, T, H], got a single number");
  check_size(header, width, file.size());

  const bool big_endian = header.type[0] == '>' || (header.type[0] != '<' && big_endian_host);
  NpyArray array{header.shape, std::vector<float>(file.size() / width)};
  for (size_t index = 0; index < array.values.size(); ++index) {
    size_t stored = index;
    if (header.fortran_order) {
      stored = 0;
      size_t rest = index;
      for (auto size = header.shape.rbegin(); size != header.shape.rend(); ++size) {
        stored = stored * *size + rest % *size;
        rest /= *size;
      }
    }
    array.values[index] = read_value(file.substr(stored * width, width), big_endian);
  }
  return array;
}

std::string npy_header(std::span<const int64_t> shape) {
  std::string text = join_text("{'descr': '", big_endian_host ? ">" : "<", "f4', 'fortran_order': False, ");
  text += "'shape': (";
  for (const int64_t size : shape) text += join_text(size, ", ");
  text += "), }";
  // The format pads the header so that the data starts at a multiple of 64 bytes.
  const size_t used = magic.size() + 4 + text.size() + 1;
  text.append((64 - used % 64) % 64, ' ').push_back('\n');
  const std::string version_and_length{1, 0, static_cast<char>(text.size() % 256),
                                       static_cast<char>(text.size() / 256)};
  return join_text(magic, version_and_length, text);
}

}  // namespace gatefuse::cli
