// Split models: files named NAME-00001-of-0000N.gguf, of which the first has the metadata.
#include "base/error.h"
#include "base/text.h"
#include "gguf/file.h"

namespace gatefuse::gguf {
namespace {

struct Split {
  int64_t index;
  int64_t parts;
  int64_t tensors;  // over all parts; -1 if not stated

  bool operator==(const Split&) const = default;
};

Split split_of(const Header& header, std::string_view label) {
  const auto read = [&](std::string_view key, int64_t absent, int64_t limit) {
    for (const Entry& entry : header.metadata) {
      if (entry.key != key) continue;
      const int64_t number = entry.value.integer().value_or(-1);
      if (number >= 0 && number <= limit) return number;
      fail(Status::bad_file, label, ": key '", key, "': expected an integer from 0 to the limit of ", limit,
           ", got ", summary(entry.value));
    }
    return absent;
  };
  // A merged file keeps these keys, with a count of 0.
  const int64_t parts = read("split.count", 1, limits::parts);
  if (parts <= 1) return {0, 1, -1};
  return {read("split.no", 0, parts - 1), parts, read("split.tensors.count", -1, limits::tensors)};
}

std::string suffix_of(int64_t index, int64_t parts) {
  const auto padded = [](int64_t number) { return to_text(100000 + number).substr(1); };
  return join_text("-", padded(index + 1), "-of-", padded(parts), ".gguf");
}

}  // namespace

void File::map_other_parts() {
  const Split opened = split_of(header_, label_);
  if (opened.parts == 1) return;
  const Part own = parts_.front();
  const std::string suffix = suffix_of(opened.index, opened.parts);
  if (!own.path.ends_with(suffix)) {
    fail(Status::bad_file, label_, ": this is part ", opened.index + 1, " of ", opened.parts,
         " of a split model, so its name must end in ", suffix, " for the others to be found");
  }
  const std::string stem = own.path.substr(0, own.path.size() - suffix.size());
  parts_.clear();
  for (int index = 0; index < opened.parts; ++index) {
    const std::string path = stem + suffix_of(index, opened.parts);
    if (!path_exists(path)) {
      fail(Status::io_error, printable(path), ": part ", index + 1, " of ", opened.parts,
           " of this split model is missing; put all parts into one folder");
    }
    const auto bytes = index == opened.index ? own.known : mappings_.emplace_back(path).bytes();
    parts_.push_back({path, bytes.size(), bytes});
  }
}

void File::join_parts() {
  const int64_t parts = std::ssize(parts_);
  int64_t tensors = -1;
  for (int index = 0; index < parts; ++index) {
    const Part& part = parts_[index];
    const std::string label = printable(part.path);
    Header header = parse_header({part.known, part.bytes}, label);
    const Split split = split_of(header, label);
    if (index == 0) tensors = split.tensors;
    if (split != Split{index, parts, tensors}) {
      fail(Status::bad_file, label, ": expected part ", index + 1, " of the same split model as ", label_,
           " (", parts, " in all), got a file with other split keys (part ", split.index + 1, " of ",
           split.parts, ")");
    }
    for (TensorInfo& tensor : header.tensors) tensor.part = index;
    if (index == 0) {
      header_ = std::move(header);
    } else if (header_.tensors.size() + header.tensors.size() <= limits::tensors) {
      header_.tensors.insert(header_.tensors.end(), header.tensors.begin(), header.tensors.end());
    } else {
      fail(Status::bad_file, label_, ": the parts' tensors are past the limit of ", limits::tensors);
    }
  }
  if (tensors >= 0 && tensors != std::ssize(header_.tensors)) {
    fail(Status::bad_file, label_, ": expected ", tensors, " tensors in all parts, got ",
         header_.tensors.size());
  }
}

}  // namespace gatefuse::gguf
