// Files that must be refused, built field by field without the writer.
#include <sys/stat.h>

#include "gguf/file.h"
#include "support/file_helpers.h"

namespace gatefuse::gguf {
namespace {

using namespace std::string_literals;

std::string u32(uint32_t number) { return as_text(std::as_bytes(std::span(&number, 1))); }
std::string u64(uint64_t number) { return as_text(std::as_bytes(std::span(&number, 1))); }
std::string text(const std::string& letters) { return u64(letters.size()) + letters; }
std::string start(uint64_t tensors, uint64_t keys) { return "GGUF" + u32(3) + u64(tensors) + u64(keys); }
std::string key(const std::string& name, ValueType type) {
  return text(name) + u32(static_cast<uint32_t>(type));
}
std::string tensor(const std::string& name, uint64_t columns, uint64_t rows, Type type, uint64_t offset) {
  return text(name) + u32(2) + u64(columns) + u64(rows) + u32(static_cast<uint32_t>(type)) + u64(offset);
}
std::string nested(int depth) {
  std::string bytes = start(0, 1) + key("k", ValueType::array);
  for (int level = 1; level < depth; ++level) bytes += u32(9) + u64(1);
  return bytes + u32(0) + u64(0);
}
const std::string room(512, '\0');

File parse(const std::string& bytes) { return {std::as_bytes(std::span(bytes)), "f"}; }

void expect_bad(const std::string& bytes, const std::string& words) {
  expect_error(Status::bad_file, words, [&] { parse(bytes); });
}

TEST(GgufRefusal, SaysWhatAForeignFileIs) {
  const Scratch folder;
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "an empty file"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "a Git LFS pointer"},
      {"\xef\xbb\xbf\n <!DOCTYPE HTML><title>404</title>", "an HTML page"},
      {u64(2) + "{}", "a safetensors file"},
      {u64('{') + "{\"a\":", "a safetensors file"},
      {"PK\3\4", "a zip archive"},
      {"tjgg" + u32(3), "before GGUF"},
      {room, "starts with zeros"},
      {R"({"error":"gated"})", R"(JSON that starts with '{"error":"gated"}')"},
      {"Entry not found\n", "starts with 'Entry not found\\n'"},
      {"GGUF\0\0\0\3"s + room, "the other byte order"},
      {"FUGG\0\0\0\2"s + room, "the other byte order"}};
  for (const auto& entry : cases) {
    expect_error(Status::bad_file, entry.second, [&] { const File file(folder.write("f", entry.first)); });
  }
}

TEST(GgufRefusal, SaysWhatIsNoFile) {
  const Scratch folder;
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  expect_error(Status::io_error, "got a folder", [&] { const File file(folder / "."); });
  expect_error(Status::io_error, "got a pipe", [&] { const File file(folder / "pipe"); });
  expect_error(Status::io_error, "a\\nb: cannot open: No such file",
               [&] { const File file(folder / "a\nb"); });
}

TEST(GgufRefusal, NamesAnotherVersion) {
  for (const uint32_t version : {0U, 1U, 4U}) {
    expect_error(Status::unsupported, join_text("version 2 or 3, got ", version),
                 [&] { parse("GGUF" + u32(version) + room); });
  }
}

TEST(GgufRefusal, GivesBothSizesWhereverADownloadStopped) {
  std::string whole = start(1, 1) + key("k", ValueType::array) + u32(8) + u64(2) + text("one") + text("two") +
                      tensor("t", 32, 2, Type::q8_0, 0);
  whole.resize(128 + 68);
  EXPECT_EQ(parse(whole).tensors()[0].offset, 128);
  for (size_t size = 1; size < whole.size(); ++size) {
    expect_bad(whole.substr(0, size), join_text(" bytes, got ", size, "; is it an unfinished download?"));
  }
  expect_bad(whole.substr(0, 150), "expected 196 bytes, got 150");
}

TEST(GgufRefusal, HoldsCountsAgainstTheLimits) {
  const std::string array = start(0, 1) + key("k", ValueType::array);
  for (const uint64_t beyond : {uint64_t{1}, uint64_t{1} << 63}) {
    expect_bad(start(limits::tensors + beyond, 0), "tensors are past the limit of 1048576");
    expect_bad(start(0, limits::entries + beyond), "keys are past the limit of 65536");
    expect_bad(start(0, 1) + u64(limits::name_bytes + beyond) + room, "bytes in a key are past the limit");
    expect_bad(start(1, 0) + u64(limits::name_bytes + beyond) + room, "name are past the limit");
    expect_bad(array + u32(0) + u64(limits::array_elements + beyond),
               "elements in an array are past the limit");
    expect_bad(start(0, 1) + key("k", ValueType::string) + u64(limits::header_bytes + beyond),
               "past the limit");
  }
  expect_bad(start(0, 1) + key("k", ValueType::string) + u64(limits::header_bytes),
             "header is past the limit");
  expect_bad(start(limits::tensors, limits::entries), "the file ends within its header");
  const std::string many_parts = start(0, 1) + key("split.count", ValueType::u32) + u32(4097);
  expect_error(Status::bad_file, "limit of 4096", [&] { const File file(Scratch().write("f", many_parts)); });
  const std::string deepest = nested(limits::nesting);
  EXPECT_EQ(parse(deepest).metadata().size(), 1);
  expect_bad(nested(limits::nesting + 1), "nested past the limit of 8");
}

TEST(GgufRefusal, NamesTheKeyThatIsWrong) {
  expect_bad(start(0, 1) + text("k\x1b") + u32(13) + room, "key 'k\\x1b': expected a value type");
  expect_bad(start(0, 2) + key("k", ValueType::u8) + "a" + key("k", ValueType::u8) + "b",
             "'k' appears twice");
  expect_bad(start(0, 1) + key("general.alignment", ValueType::u32) + u32(0), "from 1 to 1073741824, got 0");
  expect_bad(start(0, 1) + key("general.alignment", ValueType::string) + text("32"), "got '32'");
}

TEST(GgufRefusal, NamesTheTensorThatIsWrong) {
  const auto expect_bad_tensors = [](uint64_t count, const std::string& list, const std::string& words) {
    expect_bad(start(count, 0) + list + room, words);
  };
  const std::string first = tensor("t", 16, 1, Type::f32, 0);
  expect_bad_tensors(1, tensor("t\r", 288, 1, Type::q4_k, 0),
                     "'t\\r': expected rows that are a multiple of Q4_K's block size 256");
  expect_bad_tensors(1, text("t") + u32(6), "'t': expected at most 4 axes, got 6");
  expect_bad_tensors(1, text("t") + u32(5) + u64(2) + u64(2) + u64(2) + u64(2) + u64(2),
                     "'t': expected at most 4 axes, got 5");
  expect_bad_tensors(1, tensor("t", 1ULL << 32, 1ULL << 32, Type::f32, 0), "past the limit of 2^56 values");
  expect_bad_tensors(1, tensor("t", 0, UINT64_MAX, Type::f32, 0), "past the limit of 2^56 values");
  expect_bad_tensors(1, tensor("t", 1, 1, Type::f32, 4), "a multiple of 32, got 4");
  expect_bad_tensors(1, tensor("t", 8, 1, Type::f32, UINT64_MAX - 31), "an offset below 2^60");
  expect_bad_tensors(1, tensor("t", 8, 1, static_cast<Type>(99), 4096), "expected at least 4192 bytes");
  expect_bad_tensors(2, first + tensor("u", 8, 1, Type::f32, 32), "'t' and 'u' overlap");
  expect_bad_tensors(2, first + tensor("t", 8, 1, Type::f32, 64), "'t' appears twice");
}

}  // namespace
}  // namespace gatefuse::gguf
