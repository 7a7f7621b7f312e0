#include "conformance/placement.h"

#include <algorithm>
#include <cstring>

#include "base/guarded_pages.h"
#include "base/portable.h"

namespace gatefuse::conformance {
namespace {

constexpr std::byte nan_byte{0xFF};
constexpr std::byte canary{0xFD};
constexpr int64_t canary_bytes = 256;
constexpr size_t workspace_lead = canary_bytes + 1;

// On the host, `slack` bytes before the guard page keep the memory from being aligned by chance.
std::shared_ptr<std::byte> allocate(Device& device, size_t bytes, GuardedEnd end, size_t slack = 0) {
  if (device.info().host_memory) return allocate_guarded(bytes + slack, end);
  const std::shared_ptr<void> memory = device.allocate(std::max<size_t>(bytes, 1));
  return std::static_pointer_cast<std::byte>(memory);
}

void check_filler(std::span<const std::byte> bytes, std::byte filler, int64_t origin,
                  const std::string& what) {
  const auto differs = [filler](std::byte byte) { return byte != filler; };
  const auto first = std::find_if(bytes.begin(), bytes.end(), differs);
  if (first == bytes.end()) return;
  fail(Status::device_error, std::count_if(first, bytes.end(), differs), " bytes were written outside ", what,
       ", the first at offset ", first - bytes.begin() - origin);
}

Tensor with_strides(Tensor view, Layout layout) {
  const int64_t element = type_info(view.type).alignment;
  int64_t inner = view.row_bytes();
  for (int axis = view.rank - 2; axis >= 0; --axis) {
    int64_t stride = inner;
    if (layout == Layout::padded) stride = round_up(inner, 16) + 48;
    if (layout == Layout::odd) stride = round_up(inner + 1, 2 * element) + element;
    if (layout == Layout::distant && axis == 0) stride = (int64_t{1} << 32) + round_up(inner, 256);
    view.strides[axis] = layout == Layout::reversed ? -stride : stride;
    inner = stride * view.shape[axis];
  }
  return view;
}

}  // namespace

PlacedArray::PlacedArray(Queue queue, const Array& array)
    : queue_(queue),
      view_(with_strides(array.content.view(), array.layout)),
      distant_(array.layout == Layout::distant),
      filler_(array.written ? canary : nan_byte) {
  const int64_t element = type_info(view_.type).alignment;
  const int64_t margin = array.written ? canary_bytes : 0;
  const int64_t shift = array.layout == Layout::shifted || array.layout == Layout::odd ? element : 0;
  const Extent span = extent(view_);
  offset_ = margin + shift - span.begin;
  bytes_ = offset_ + span.end + margin;
  const bool aligned_by_chance = shift != 0 && span.end % 16 == 0;
  memory_ =
      allocate(queue.device, bytes_, array.layout == Layout::reversed ? GuardedEnd::front : GuardedEnd::back,
               aligned_by_chance ? element : 0);
  view_ = view_of(memory_.get());
  upload(array.content);
}

Tensor PlacedArray::view_of(std::byte* memory) const {
  Tensor view = view_;
  view.data = memory + offset_;
  return view;
}

void PlacedArray::upload(const HostTensor& content) const {
  if (distant_) {
    for (int64_t i = 0; i < view_.shape[0]; ++i) {
      queue_.device.upload(view_.at(i), content.view().at(i), content.view().strides[0], queue_.stream);
    }
  } else if (bytes_ != 0) {
    std::vector<std::byte> image(bytes_, filler_);
    copy_rows(content.view(), view_of(image.data()));
    queue_.device.upload(memory_.get(), image.data(), image.size(), queue_.stream);
  }
}

HostTensor PlacedArray::download() const {
  HostTensor content(view_.type, std::span(view_.shape).first(view_.rank));
  if (distant_) {
    for (int64_t i = 0; i < view_.shape[0]; ++i) {
      queue_.device.download(content.view().at(i), view_.at(i), content.view().strides[0], queue_.stream);
    }
  } else if (bytes_ != 0) {
    std::vector<std::byte> image(bytes_);
    queue_.device.download(image.data(), memory_.get(), image.size(), queue_.stream);
    const Tensor view = view_of(image.data());
    copy_rows(view, content.view());
    for (int64_t row = 0; row < view.rows(); ++row) std::fill_n(view.row(row), view.row_bytes(), filler_);
    check_filler(
        image, filler_, offset_,
        join_text("the view ", view_, " of row stride ", view_.strides[std::max(view_.rank - 2, 0)]));
  }
  return content;
}

Workspace::Workspace(Queue queue, size_t bytes) : queue_(queue), bytes_(bytes) {
  if (bytes == 0) return;
  std::vector<std::byte> image(workspace_lead + bytes + canary_bytes, canary);
  std::fill_n(image.begin() + workspace_lead, bytes, nan_byte);
  // The address is 1 past a multiple of 256, which loses the most to alignment.
  memory_ =
      allocate(queue.device, image.size(), GuardedEnd::back, round_up(image.size(), 256) - image.size());
  queue.device.upload(memory_.get(), image.data(), image.size(), queue.stream);
}

Execution Workspace::filled_with_nan() const {
  return {queue_.stream, memory_ ? memory_.get() + workspace_lead : nullptr, bytes_};
}

Execution Workspace::at_the_end() const {
  return {queue_.stream, memory_ ? memory_.get() + workspace_lead + canary_bytes : nullptr, bytes_};
}

void Workspace::check() const {
  if (!memory_) return;
  const std::string what = join_text("the workspace of ", bytes_, " bytes");
  for (const int64_t start : {-canary_bytes, static_cast<int64_t>(bytes_)}) {
    std::array<std::byte, canary_bytes> margin{};
    queue_.device.download(margin.data(), memory_.get() + workspace_lead + start, margin.size(),
                           queue_.stream);
    check_filler(margin, canary, -start, what);
  }
}

}  // namespace gatefuse::conformance
