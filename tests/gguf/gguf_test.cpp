// Files that must load.
#include "base/text.h"
#include "gguf/file.h"
#include "gguf/writer.h"
#include "support/file_helpers.h"

namespace gatefuse::gguf {
namespace {

using namespace std::string_literals;

constexpr std::array<float, 6> six{1, 2, 3, 4, 5, 6};
const Tensor matrix = Tensor::dense(six.data(), Type::f32, {2, 3});

std::vector<float> values_of(const File& file, std::string_view name) {
  const Tensor view = file.view(*file.find_tensor(name));
  const auto* first = static_cast<const float*>(view.data);
  return {first, first + view.bytes() / 4};
}

TEST(Gguf, WritesTheBytesOfTheSpecification) {
  Writer writer;
  writer.set("k", uint16_t{0x0102});
  writer.add_tensor("t", Tensor::dense("abcdef", Type::i8, {2, 3}));
  const std::string header =
      "GGUF\3\0\0\0\1\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0"
      "\1\0\0\0\0\0\0\0k\2\0\0\0\2\1"
      "\1\0\0\0\0\0\0\0t\2\0\0\0\3\0\0\0\0\0\0\0\2\0\0\0\0\0\0\0\x18\0\0\0\0\0\0\0\0\0\0\0"s;
  EXPECT_EQ(as_text(writer.to_bytes()),
            header + std::string(96 - header.size(), '\0') + "abcdef" + std::string(26, '\0'));
}

TEST(Gguf, ReadsEveryKindOfValue) {
  const std::vector<std::pair<OwnedValue, std::string>> cases{{uint8_t{200}, "u8 200"},
                                                              {int8_t{-5}, "i8 -5"},
                                                              {uint16_t{65535}, "u16 65535"},
                                                              {int16_t{-300}, "i16 -300"},
                                                              {UINT32_MAX, "u32 4294967295"},
                                                              {-70000, "i32 -70000"},
                                                              {1.5F, "f32 1.5"},
                                                              {true, "bool true"},
                                                              {"a\nb", "string 'a\\nb'"},
                                                              {std::vector{1, 2}, "array 2 x i32"},
                                                              {UINT64_MAX, "u64 18446744073709551615"},
                                                              {INT64_MIN, "i64 -9223372036854775808"},
                                                              {-0.25, "f64 -0.25"}};
  Writer writer;
  for (const auto& [value, line] : cases) writer.set(line, value);
  const auto bytes = writer.to_bytes();
  const File file(bytes, "f");
  ASSERT_EQ(file.metadata().size(), cases.size());
  for (uint32_t index = 0; index < cases.size(); ++index) {
    const Value& value = file.metadata()[index].value;
    EXPECT_EQ(value.type(), static_cast<ValueType>(index));
    EXPECT_EQ(join_text(type_name(value.type()), " ", summary(value)), cases[index].second);
  }
  EXPECT_EQ(file.number("i8 -5"), -5);
  EXPECT_EQ(file.integer("absent"), std::nullopt);
  expect_error(Status::bad_file, "key 'f32 1.5': expected an integer, got 1.5",
               [&] { file.integer("f32 1.5"); });
}

TEST(Gguf, ReadsRangesOfArrays) {
  const OwnedValue numbers(std::vector<int16_t>{5, 6, 7});
  EXPECT_EQ(numbers.view().elements(2).at(0).integer(), 7);
  EXPECT_TRUE(numbers.view().elements(3).empty());
  const OwnedValue nested(std::vector<std::vector<std::string>>{{"a"}, {}, {"bc", "", "d"}});
  const std::vector<Value> last = nested.view().elements(2, 1).at(0).elements(1, 9);
  ASSERT_EQ(last.size(), 2);
  EXPECT_EQ(last[1].text(), "d");
}

TEST(Gguf, LoadsBothVersionsAtAnyAlignment) {
  const Scratch folder;
  for (const uint32_t version : {2U, 3U}) {
    for (const uint32_t alignment : {1U, 2U, 8U, 24U, 32U, 8192U}) {
      Writer writer(version);
      writer.set("general.alignment", alignment);
      writer.add_tensor("odd", Tensor::dense("abc", Type::i8, {3}));
      writer.add_tensor("whole", matrix);
      writer.add_tensor("empty", matrix.slice(0, 0, 0));
      writer.add_tensor("columns", matrix.slice(1, 1, 2));
      writer.write(folder / "f");
      const File file(folder / "f");
      const TensorInfo& whole = *file.find_tensor("whole");
      EXPECT_EQ(file.version(), version);
      EXPECT_EQ(whole.offset % alignment, 0);
      EXPECT_EQ(shape_text(whole.shape()), "[2, 3]");
      EXPECT_EQ(values_of(file, "whole"), std::vector(six.begin(), six.end()));
      EXPECT_EQ(values_of(file, "columns"), (std::vector<float>{2, 3, 5, 6}));
      EXPECT_EQ(reinterpret_cast<uintptr_t>(file.view(whole).data) % 4, 0);
      EXPECT_EQ(file.view(whole).data == whole.data, whole.offset % 4 == 0) << "a copy only where needed";
    }
  }
}

TEST(Gguf, ListsATensorOfAnUnknownType) {
  Writer writer;
  writer.add_tensor("new", matrix);
  writer.add_tensor("old", matrix);
  auto bytes = writer.to_bytes();
  bytes.at(as_text(bytes).find("new") + 3 + 4 + 16) = std::byte{99};
  const File file(bytes, "f");
  EXPECT_EQ(file.tensors()[0].bytes, std::nullopt);
  EXPECT_EQ(values_of(file, "old").at(5), 6);
  expect_error(Status::unsupported, "tensor 'new' has the unknown type 99",
               [&] { file.view(file.tensors()[0]); });
}

TEST(Gguf, ReachesPastFourGibibytes) {
  const Scratch folder;
  Writer writer;
  writer.add_tensor("far", matrix);
  std::string bytes = as_text(writer.to_bytes());
  bytes.at(bytes.find("far") + 3 + 4 + 16 + 4 + 4) = 1;  // adds 2^32 to its offset
  const size_t data = bytes.size() - 32;
  std::fstream(folder.write("f", bytes.substr(0, data))).seekp((int64_t{1} << 32) + data)
      << bytes.substr(data);
  EXPECT_EQ(values_of(File(folder / "f"), "far").at(5), 6);
}

TEST(Gguf, AFailedWriteKeepsTheOldFile) {
  const Scratch folder;
  Writer writer;
  writer.add_tensor("short", Type::f32, std::array<int64_t, 1>{7},
                    [](const Sink& sink) { sink(std::as_bytes(std::span(six))); });
  expect_error(Status::invalid_argument, "'short': expected 28 bytes, got 24",
               [&] { writer.write(folder.write("f", "old")); });
  EXPECT_EQ(folder.read("f"), "old");
  expect_error(Status::invalid_argument, "added before", [&] { writer.add_tensor("short", matrix); });
  expect_error(Status::invalid_argument, "block size 256",
               [&] { writer.add_tensor("t", Tensor::dense(nullptr, Type::q4_k, {288})); });
  expect_error(Status::invalid_argument, "expected a u32", [&] { writer.set("general.alignment", 0U); });
}

TEST(Printable, EscapesControlsAndStrayBytesOnly) {
  EXPECT_EQ(printable("a\0\x1b[2J\t\x7f"s), "a\\x00\\x1b[2J\\t\\x7f");
  EXPECT_EQ(printable("é 漢 🙂"), "é 漢 🙂");
  EXPECT_EQ(printable("\xc2\x9b \xe2\x80\xa8"), "\\xc2\\x9b \\xe2\\x80\\xa8");
  EXPECT_EQ(printable("\xc0\xaf \xed\xa0\x80 \xff \xe6\xbc"), "\\xc0\\xaf \\xed\\xa0\\x80 \\xff \\xe6\\xbc");
  EXPECT_EQ(printable("aé漢", 2), "aé...");
}

class SplitModel : public testing::Test {
 protected:
  SplitModel() {
    for (int index = 0; index < 3; ++index) write_part(index, index);
  }
  std::string path(int index) const { return folder_ / join_text("m-0000", index + 1, "-of-00003.gguf"); }
  // The first part has only the metadata.
  void write_part(int index, int stated_index, int tensors = 2) const {
    Writer writer;
    writer.set("split.no", static_cast<uint16_t>(stated_index));
    writer.set("split.count", uint16_t{3});
    writer.set("split.tensors.count", tensors);
    if (index == 0) writer.set("general.name", "whole");
    if (index != 0) writer.add_tensor(join_text("t", index), matrix.select(0, index - 1));
    writer.write(path(index));
  }
  void expect_refusal(Status status, const std::string& words) const {
    expect_error(status, words, [&] { const File file(path(0)); });
  }

  Scratch folder_;
};

TEST_F(SplitModel, OpensByAnyPart) {
  for (int index = 0; index < 3; ++index) {
    const File file(path(index));
    EXPECT_EQ(file.text("general.name"), "whole");
    EXPECT_EQ(file.parts().size(), 3);
    EXPECT_EQ(file.find_tensor("t2")->part, 2);
    EXPECT_EQ(values_of(file, "t1"), (std::vector<float>{1, 2, 3}));
    EXPECT_EQ(values_of(file, "t2"), (std::vector<float>{4, 5, 6}));
  }
}

TEST_F(SplitModel, NamesThePartThatIsWrong) {
  std::filesystem::resize_file(path(2), 165);
  expect_refusal(Status::bad_file, path(2) + ": the file is too short: expected 172 bytes, got 165");
  write_part(2, 1);
  expect_refusal(Status::bad_file, path(2) + ": expected part 3 of the same split model");
  std::filesystem::rename(path(1), folder_ / "renamed.gguf");
  expect_refusal(Status::io_error, path(1) + ": part 2 of 3 of this split model is missing");
  expect_error(Status::bad_file, "must end in -00002-of-00003.gguf",
               [&] { const File file(folder_ / "renamed.gguf"); });
}

TEST_F(SplitModel, CountsTheTensors) {
  for (int index = 0; index < 3; ++index) write_part(index, index, 5);
  expect_refusal(Status::bad_file, "expected 5 tensors in all parts, got 2");
}

}  // namespace
}  // namespace gatefuse::gguf
