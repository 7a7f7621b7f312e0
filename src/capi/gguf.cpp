#include "capi/gguf.h"

#include "capi/boundary.h"
#include "capi/device.h"
#include "capi/operators.h"
#include "capi/tensor.h"
#include "models/moe_layers.h"

using namespace gatefuse;
using namespace gatefuse::capi;

struct gf_weights {
  std::shared_ptr<const gguf::File> file;  // null if the weights were uploaded
  std::shared_ptr<Device> device;
  weights::PlacedBlock block;
};

namespace {

const gguf::File& file_of(const gf_gguf* file) {
  const gguf::File& own = *required(file, "file").file;
  own.check_unchanged();
  return own;
}

gf_bytes bytes_of(std::string_view text) { return {text.data(), text.size()}; }

gf_value value_of(const gguf::Value& own) {
  gf_value value{static_cast<gf_value_type>(own.type()), static_cast<gf_value_type>(own.element_type()),
                 static_cast<int64_t>(own.size())};
  value.integer = own.integer().value_or(static_cast<int64_t>(own.unsigned_integer().value_or(0)));
  if (own.boolean().value_or(false)) value.integer = 1;
  value.number = own.number().value_or(0);
  value.bytes = bytes_of(own.text().value_or(""));
  if (value.type == GF_VALUE_ARRAY)
    value.bytes = {reinterpret_cast<const char*>(own.bytes().data()), own.bytes().size()};
  return value;
}

template <class Item>
const Item& item_at(std::span<const Item> items, int64_t index, const char* kind) {
  if (index < 0 || index >= std::ssize(items)) {
    fail(Status::invalid_argument, "index: expected that of one of the ", items.size(), " ", kind, ", got ",
         index);
  }
  return items[index];
}

}  // namespace

gf_status gf_gguf_open(const char* path, gf_gguf** file) {
  return guard([&] {
    required(file, "file") = nullptr;
    *file = new gf_gguf{std::make_shared<gguf::File>(&required(path, "path"))};
  });
}

void gf_gguf_close(gf_gguf* file) { delete file; }

int64_t gf_gguf_key_count(const gf_gguf* file) {
  return file != nullptr ? std::ssize(file->file->metadata()) : 0;
}

int64_t gf_gguf_find_key(const gf_gguf* file, const char* key) {
  for (int64_t index = 0; key != nullptr && index < gf_gguf_key_count(file); ++index) {
    if (file->file->metadata()[index].key == key) return index;
  }
  return -1;
}

gf_status gf_gguf_value(const gf_gguf* file, int64_t index, gf_bytes* key, gf_value* value) {
  return guard([&] {
    const gguf::Entry& entry = item_at(file_of(file).metadata(), index, "keys");
    if (key != nullptr) *key = bytes_of(entry.key);
    if (value != nullptr) *value = value_of(entry.value);
  });
}

gf_status gf_gguf_elements(const gf_value* array, int64_t first, int64_t count, gf_value* elements) {
  return guard([&] {
    if (required(array, "array").type != GF_VALUE_ARRAY) {
      fail(Status::invalid_argument, "array: expected an array, got a value of type ", array->type);
    }
    check_source(array->bytes.data);
    const gguf::Value own(gguf::ValueType::array,
                          std::as_bytes(std::span(array->bytes.data, array->bytes.length)));
    if (first < 0 || count < 0 || count > static_cast<int64_t>(own.size()) - first) {
      fail(Status::invalid_argument, "count: expected a range of the ", own.size(), " elements, got ", count,
           " from ", first);
    }
    for (const gguf::Value& element : own.elements(first, count)) {
      required(elements, "elements") = value_of(element);
      ++elements;
    }
  });
}

int64_t gf_gguf_tensor_count(const gf_gguf* file) {
  return file != nullptr ? std::ssize(file->file->tensors()) : 0;
}

int64_t gf_gguf_find_tensor(const gf_gguf* file, const char* name) {
  const gguf::TensorInfo* found =
      file != nullptr && name != nullptr ? file->file->find_tensor(name) : nullptr;
  return found != nullptr ? found - file->file->tensors().data() : -1;
}

gf_status gf_gguf_tensor(const gf_gguf* file, int64_t index, gf_bytes* name, gf_tensor* tensor) {
  return guard([&] {
    const gguf::TensorInfo& info = item_at(file_of(file).tensors(), index, "tensors");
    if (name != nullptr) *name = bytes_of(info.name);
    if (tensor == nullptr) return;
    *tensor = to_c(info.bytes ? file->file->view(info) : Tensor{nullptr, info.type, info.rank, info.sizes});
  });
}

gf_status gf_gguf_moe_layers(const gf_gguf* file, int32_t* layers, size_t capacity, size_t* count) {
  return guard([&] {
    const std::vector<int> own = models::moe_layers(file_of(file));
    required(count, "count") = own.size();
    if (capacity != 0) std::copy_n(own.begin(), std::min(capacity, own.size()), &required(layers, "layers"));
  });
}

gf_status gf_gguf_load_moe(const gf_gguf* file, int32_t layer, uint32_t flags, gf_device* device,
                           gf_moe_layer* call, gf_weights** weights) {
  return guard([&] {
    required(weights, "weights") = nullptr;
    if ((flags & ~uint32_t{GF_LOAD_BLOCK}) != 0)
      fail(Status::unsupported, "flags: expected 0 or GF_LOAD_BLOCK, got ", flags);
    const size_t size = checked_size(required(call, "call").op.size, "call");
    const std::shared_ptr<Device>& owner = required(device, "device").device;
    const weights::MoeBlock block = models::load_moe_block(
        file_of(file), layer == GF_FIRST_MOE_LAYER ? std::nullopt : std::optional(layer));
    auto loaded = std::make_unique<gf_weights>(
        gf_weights{owner->info().host_memory ? file->file : nullptr, owner, weights::place(block, *owner)});
    gf_moe_layer filled =
        to_c((flags & GF_LOAD_BLOCK) != 0 ? loaded->block.block({}, {}) : loaded->block.layer({}, {}));
    if (sets_field_past(&filled, size, sizeof(filled))) {
      fail(Status::unsupported, "call: this layer needs fields that a gf_moe_layer of ", size,
           " bytes lacks; build with a later header");
    }
    filled.op.size = size;
    write_sized(call, filled, size, "call");
    *weights = loaded.release();
  });
}

void gf_weights_close(gf_weights* weights) { delete weights; }
