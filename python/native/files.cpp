#include "files.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "model_facts.h"
#include "models/moe_layers.h"
#include "view.h"

namespace gatefuse::python {
namespace {

struct File {
  using Starts = std::vector<std::pair<nb::bytes, uint64_t>>;

  Starts starts;  // what a file of headers points into
  std::shared_ptr<const gguf::File> file;

  File(const nb::bytes& label, Starts given) : starts(std::move(given)) {
    std::vector<gguf::FileStart> views;
    for (const auto& [bytes, size] : starts)
      views.push_back({std::as_bytes(std::span(bytes.c_str(), bytes.size())), size});
    try {
      file = std::make_shared<gguf::File>(std::string(label.c_str(), label.size()), views);
    } catch (const gguf::HeaderContinues& error) {
      PyErr_SetString(PyExc_EOFError, error.what());
      throw nb::python_error();
    }
  }

  explicit File(const nb::bytes& path) {
    const std::string name(path.c_str(), path.size());
    without_gil([&] {
      file = std::make_shared<gguf::File>(name);
      // PyTorch knows no read-only tensors, and a write to one must not end the process.
      for (const gguf::TensorInfo& tensor : file->tensors()) allow_private_writes(mapped(tensor));
    });
  }

  const gguf::File& unchanged() const {
    file->check_unchanged();
    return *file;
  }

  const gguf::File& with_data() const {
    if (!file->has_data())
      fail(Status::invalid_argument, file->label(), ": only the header is here, and no tensor's data");
    return unchanged();
  }

  static std::span<const std::byte> mapped(const gguf::TensorInfo& tensor) {
    return {tensor.data, tensor.bytes.value_or(0)};
  }

  template <class Item>
  static const Item& item(std::span<const Item> items, size_t index) {
    if (index >= items.size()) throw nb::index_error();
    return items[index];
  }

  // The tensor's bytes, which keep the file open, and the number of its type.
  nb::object packed(const Tensor& tensor) const {
    if (!tensor) return nb::none();
    View view{tensor.at(), find_element("uint8"), tensor.rank, tensor.shape, tensor.strides};
    view.shape[view.rank - 1] = tensor.row_bytes();
    view.strides[view.rank - 1] = 1;
    view.owner = file;
    return nb::make_tuple(view, static_cast<int>(tensor.type));
  }
};

const File& own_file(nb::handle file) {
  if (!nb::isinstance<File>(file)) throw nb::type_error("file: expected a File");
  return nb::cast<const File&>(file);
}

nb::object to_python(const gguf::Value& value) {
  if (value.type() == gguf::ValueType::array) {
    nb::list elements;
    for (const gguf::Value& element : value.elements()) elements.append(to_python(element));
    return elements;
  }
  if (const auto text = value.text()) return decoded(*text);
  if (const auto flag = value.boolean()) return nb::bool_(*flag);
  if (const auto integer = value.integer()) return nb::int_(*integer);
  if (const auto integer = value.unsigned_integer()) return nb::int_(*integer);
  return nb::float_(value.number().value_or(0));
}

// By the names of moe_layer's arguments.
nb::dict moe_layer(const File& file, int layer) {
  const weights::MoeBlock block = models::load_moe_block(file.with_data(), layer);
  const MoeWeights& weights = block.weights;
  const GateUp& pair = weights.experts.gate_up;
  nb::dict found;
  for (const auto& [name, tensor] : {std::pair{"router", &weights.router},
                                     {"router_bias", &weights.router_bias},
                                     {"bias", &weights.routing.bias},
                                     {"gate", &pair.gate},
                                     {"up", &pair.up},
                                     {"down", &weights.experts.down},
                                     {"gate_bias", &pair.gate_bias},
                                     {"up_bias", &pair.up_bias},
                                     {"down_bias", &weights.experts.down_bias},
                                     {"shared_gate", &weights.shared.gate},
                                     {"shared_up", &weights.shared.up},
                                     {"shared_down", &weights.shared.down},
                                     {"shared_router", &weights.shared.router},
                                     {"gate_scale", &pair.gate_scale},
                                     {"up_scale", &pair.up_scale},
                                     {"down_scale", &weights.experts.down_scale},
                                     {"shared_gate_scale", &weights.shared.gate_scale},
                                     {"shared_up_scale", &weights.shared.up_scale},
                                     {"shared_down_scale", &weights.shared.down_scale},
                                     {"norm_weight", &block.norm_weight}}) {
    found[name] = file.packed(*tensor);
  }
  const Activation& activation = pair.activation;
  found["activation"] =
      nb::make_tuple(names_of(activation.kind).at(static_cast<size_t>(activation.kind)), activation.gate_cap,
                     activation.up_cap, activation.limit, activation.alpha);
  found["top_k"] = weights.routing.top_k;
  found["normalize"] = weights.routing.normalize;
  found["score"] = weights.routing.score == Score::softmax ? "softmax" : "sigmoid";
  found["groups"] = weights.routing.groups;
  found["top_groups"] = weights.routing.top_groups;
  found["scale"] = weights.routing.scale;
  found["eps"] = block.eps;
  found["residual_scale"] = block.residual_scale;
  return found;
}

}  // namespace

const gguf::File& file_in(nb::handle file) { return *own_file(file).file; }

std::shared_ptr<const gguf::File> file_with_data_in(nb::handle file) {
  own_file(file).with_data();
  return own_file(file).file;
}

void define_file(nb::module_& module) {
  nb::class_<File>(module, "File")
      .def(nb::init<const nb::bytes&>())
      .def_static(
          "from_headers",
          [](const nb::bytes& label, File::Starts parts) { return File(label, std::move(parts)); },
          nb::arg("label"), nb::arg("parts"))
      .def("keys",
           [](const File& file) {
             nb::list keys;
             for (const gguf::Entry& entry : file.unchanged().metadata()) keys.append(decoded(entry.key));
             return keys;
           })
      .def("value",
           [](const File& file, size_t index) {
             return to_python(File::item(file.unchanged().metadata(), index).value);
           })
      .def("tensor_names",
           [](const File& file) {
             nb::list names;
             for (const gguf::TensorInfo& tensor : file.unchanged().tensors())
               names.append(decoded(tensor.name));
             return names;
           })
      .def("tensor",
           [](const File& file, size_t index) {
             return file.packed(file.file->view(File::item(file.with_data().tensors(), index)));
           })
      .def("release",
           [](const File& file, size_t index) {
             release_mapped_pages(File::mapped(File::item(file.with_data().tensors(), index)));
           })
      .def("moe_layers",
           [](const File& file) {
             nb::list layers;
             for (const int layer : models::moe_layers(*file.file)) layers.append(layer);
             return layers;
           })
      .def("moe_layer", &moe_layer)
      .def("model_facts", [](const File& file) { return model_facts(file.unchanged()); });
  module.def("architectures", &architecture_names);
}

}  // namespace gatefuse::python
