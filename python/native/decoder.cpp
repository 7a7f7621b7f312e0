#include "decoder.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <chrono>

#include "backends/devices.h"
#include "engine/decoder.h"
#include "files.h"
#include "models/registry.h"

namespace gatefuse::python {
namespace {

using Logits = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
// The temperature, top_k, top_p, min_p and the seed.
using Sampling = std::tuple<float, int, float, float, uint64_t>;
// A sequence, its new tokens, where the logits of the last ones go, and how to choose the next one.
using Feed = std::tuple<int, std::vector<int32_t>, std::optional<Logits>, std::optional<Sampling>>;

struct Loaded {
  Loaded(std::shared_ptr<const gguf::File> opened, const std::string& device_name,
         const engine::Options& options)
      : file(std::move(opened)),
        model(models::read_model(*file)),
        device(open_device(device_name, {options.threads})),
        decoder(model, *device, options) {
    // Uploaded weights would otherwise count against the process's memory as well.
    if (decoder.reads_file()) return;
    for (const gguf::TensorInfo& tensor : file->tensors())
      release_mapped_pages({tensor.data, tensor.bytes.value_or(0)});
  }

  std::shared_ptr<const gguf::File> file;
  models::Model model;
  std::unique_ptr<Device> device;
  engine::Decoder decoder;
};

nb::dict facts_of(const models::Model& model, const engine::Setup& capacity, const DeviceInfo& device) {
  nb::dict facts;
  facts["architecture"] = model.architecture;
  facts["vocabulary"] = model.vocabulary();
  facts["context"] = capacity.context;
  facts["trained_context"] = model.trained_context;
  facts["sequences"] = capacity.sequences;
  facts["chunk_tokens"] = capacity.chunk_tokens;
  facts["device"] = device.name;
  facts["placement"] = capacity.text;
  return facts;
}

nb::dict examine(nb::handle file, const std::string& device_name, int context, int sequences,
                 std::optional<int> host_layers, int threads) {
  const gguf::File& whole = file_in(file);
  const engine::Options options{
      .context = context, .sequences = sequences, .host_layers = host_layers, .threads = threads};
  models::Model model;
  engine::Setup placement;
  DeviceInfo info;
  without_gil([&] {
    model = models::read_model(whole.headers());
    const std::unique_ptr<Device> device = open_device(device_name, {threads});
    placement = engine::Decoder::plan(model, *device, options);
    info = device->info();
  });
  return facts_of(model, placement, info);
}

class Decoder {
 public:
  Decoder(nb::handle file, const std::string& device, int context, int sequences,
          std::optional<int> host_layers, int threads, bool exact, bool batch_invariant,
          const nb::callable& progress) {
    const std::shared_ptr<const gguf::File> opened = file_with_data_in(file);
    const engine::Options options{.context = context,
                                  .sequences = sequences,
                                  .host_layers = host_layers,
                                  .threads = threads,
                                  .arithmetic = {exact ? Precision::exact : Precision::fast, batch_invariant},
                                  .progress = [&](size_t done, size_t total) {
                                    with_gil([&] {
                                      if (PyErr_CheckSignals() != 0) throw nb::python_error();
                                      progress(done, total);
                                    });
                                  }};
    without_gil([&] { loaded_ = std::make_unique<Loaded>(opened, device, options); });
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() {
    // NOLINTNEXTLINE(bugprone-unused-return-value): no driver is left to free it
    if (lost_in_fork()) static_cast<void>(loaded_.release());
  }

  nb::dict describe() const {
    const engine::Decoder& own = loaded_->decoder;
    nb::dict facts = facts_of(own.model(), own.setup(), loaded_->device->info());
    facts["recurrent"] = own.model().is_recurrent();
    return facts;
  }

  // The sampled tokens, with -1 for the feeds that ask for none.
  std::vector<int32_t> step(const std::vector<Feed>& given, nb::handle /*progress*/) {
    std::vector<int32_t> sampled(given.size(), -1);
    std::vector<engine::Feed> feeds;
    for (const auto& [sequence, tokens, logits, sampling] : given) {
      engine::Feed& feed = feeds.emplace_back(engine::Feed{sequence, tokens});
      if (logits) {
        if (std::cmp_not_equal(logits->shape(1), loaded_->model.vocabulary()) ||
            logits->shape(0) > tokens.size())
          fail(Status::invalid_argument,
               "logits: expected at most one row a token, as long as the vocabulary");
        feed.logit_rows = static_cast<int>(logits->shape(0));
        feed.logits = logits->data();
      }
      if (!sampling) continue;
      const auto& [temperature, top_k, top_p, min_p, seed] = *sampling;
      feed.sampling = {temperature, top_k, top_p, min_p, seed};
      feed.sampled = &sampled[feeds.size() - 1];
    }
    use([&](engine::Decoder& own) { own.step(feeds); });
    return sampled;
  }

  int length(int sequence) { return idle().length(sequence); }
  void truncate(int sequence, int length) { idle().truncate(sequence, length); }

  nb::bytes save(int sequence) {
    const size_t size = idle().saved_bytes(sequence);
    auto state = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
    if (!state.is_valid()) throw nb::python_error();
    auto* bytes = reinterpret_cast<std::byte*>(PyBytes_AsString(state.ptr()));
    use([&](engine::Decoder& own) { own.save(sequence, {bytes, size}); });
    return state;
  }

  void restore(int sequence, const nb::bytes& state) {
    const auto bytes = std::as_bytes(std::span(state.c_str(), state.size()));
    use([&](engine::Decoder& own) { own.restore(sequence, bytes); });
  }

 private:
  bool lost_in_fork() const { return process_ != getpid() && !loaded_->device->info().host_memory; }

  engine::Decoder& idle() {
    if (lost_in_fork()) fail(Status::device_error, "a model on a GPU cannot be used after a fork");
    if (busy_) fail(Status::device_error, "the model is in use by another thread");
    return loaded_->decoder;
  }

  void use(const std::function<void(engine::Decoder&)>& work) {
    engine::Decoder& own = idle();
    busy_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> reset(&busy_, [](bool* busy) { *busy = false; });
    without_gil([&] { work(own); });
  }

  std::unique_ptr<Loaded> loaded_;
  pid_t process_ = getpid();
  bool busy_ = false;  // the GIL guards it
};

}  // namespace

void define_decoder(nb::module_& module) {
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<nb::handle, const std::string&, int, int, std::optional<int>, int, bool, bool,
                    const nb::callable&>(),
           nb::arg("file"), nb::arg("device"), nb::arg("context"), nb::arg("sequences"),
           nb::arg("host_layers").none(), nb::arg("threads"), nb::arg("exact"), nb::arg("batch_invariant"),
           nb::arg("progress"))
      .def("describe", &Decoder::describe)
      .def("step", &Decoder::step, nb::arg("feeds"), nb::arg("progress") = nb::none())
      .def("length", &Decoder::length)
      .def("truncate", &Decoder::truncate)
      .def("save", &Decoder::save)
      .def("restore", &Decoder::restore);
  module.def("examine", &examine, nb::arg("file"), nb::arg("device"), nb::arg("context"),
             nb::arg("sequences"), nb::arg("host_layers").none(), nb::arg("threads"));
}

}  // namespace gatefuse::python
