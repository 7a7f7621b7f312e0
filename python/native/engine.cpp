#include "engine.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <unordered_set>

#include "backends/devices.h"
#include "base/process.h"
#include "engine/engine.h"
#include "files.h"
#include "models/draft_model.h"
#include "models/registry.h"

namespace gatefuse::python {
namespace {

using namespace nb::literals;
using engine::RequestId;
using engine::Update;
using Tokens = std::vector<int32_t>;

void release_pages(const gguf::File& file) {
  for (const gguf::TensorInfo& tensor : file.tensors())
    release_mapped_pages({tensor.data, tensor.bytes.value_or(0)});
}

engine::Options on_device(engine::Options options, const Device& device, const std::string& device_name) {
  if (is_automatic(device_name)) options.further_gpus = [&device] { return open_further_gpus(device); };
  return options;
}

struct Loaded {
  Loaded(std::shared_ptr<const gguf::File> opened, const std::string& device_name,
         const engine::Options& options, std::span<const blocks::Lora> adapter)
      : file(std::move(opened)),
        model(models::read_model(*file, adapter)),
        device(open_device(device_name, {options.threads})),
        engine(model, *device, on_device(options, *device, device_name)) {
    // Uploaded weights would otherwise count against the process's memory as well.
    if (engine.reads_file()) return;
    release_pages(*file);
    if (const auto& drafter = engine.model().drafter; drafter && drafter->file) release_pages(*drafter->file);
  }

  std::shared_ptr<const gguf::File> file;
  models::Model model;
  std::unique_ptr<Device> device;
  engine::Engine engine;
};

nb::dict facts_of(const models::Model& model, const engine::Setup& setup, const DeviceInfo& device) {
  nb::dict facts;
  facts["architecture"] = model.architecture;
  facts["vocabulary"] = model.vocabulary();
  facts["recurrent"] = model.is_recurrent();
  facts["trained_context"] = model.trained_context;
  facts["context"] = setup.context;
  facts["sequences"] = setup.sequences;
  facts["cache_tokens"] = setup.cache_tokens;
  facts["placement"] = setup.text;
  facts["drafters"] = setup.drafts.text;
  facts["device"] = device.name;
  facts["devices"] = setup.shares().size();
  facts["host_memory"] = device.host_memory;
  return facts;
}

nb::dict plan(nb::handle file, const std::string& device_name, const engine::Options& options) {
  const gguf::File headers = file_in(file).headers();
  std::optional<models::Model> model;
  engine::Setup setup;
  DeviceInfo info;
  without_gil([&] {
    const models::Model& read = model.emplace(models::read_model(headers));
    const std::unique_ptr<Device> device = open_device(device_name, {options.threads});
    setup = engine::Engine::plan(read, *device, on_device(options, *device, device_name));
    info = device->info();
  });
  return facts_of(model.value(), setup, info);
}

engine::Masker allowing(const Tokens& tokens, int64_t vocabulary) {
  std::vector<uint32_t> words((vocabulary + 31) / 32);
  for (const int32_t token : tokens) {
    if (token < 0 || token >= vocabulary)
      fail(Status::invalid_argument, "allowed_tokens: expected ids from 0 to ", vocabulary - 1, ", got ",
           token);
    words[token / 32] |= 1U << (token % 32);
  }
  return [words = std::move(words)](std::span<const int32_t> /*answer*/, std::span<uint32_t> mask) {
    std::ranges::copy(words, mask.begin());
  };
}

// The engine shares the guide and not its Python object, which it could not drop without the GIL.
struct Guide {
  std::optional<int32_t> exchange(const nb::bytes& mask) const {
    std::vector<uint32_t> words(mask.size() / sizeof(uint32_t));
    std::memcpy(words.data(), mask.data(), words.size() * sizeof(uint32_t));
    std::optional<int32_t> token;
    without_gil([&] { token = shared->exchange(std::move(words)); });
    return token;
  }
  void close(const std::string& reason) const { shared->close(reason); }

  std::shared_ptr<engine::Guide> shared = std::make_shared<engine::Guide>();
};

// Only the calls that wait release the GIL: taking it back from a busy thread costs milliseconds.
class Engine {
 public:
  Engine(nb::handle file, const std::string& device, engine::Options options, const nb::callable& progress,
         const std::vector<blocks::Lora>& adapter) {
    const std::shared_ptr<const gguf::File> opened = file_with_data_in(file);
    options.progress = [&](size_t done, size_t total) {
      with_gil([&] {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        progress(done, total);
      });
    };
    without_gil([&] { loaded_ = std::make_unique<Loaded>(opened, device, options, adapter); });
    is_on_gpu_ = !loaded_->device->info().host_memory;
    all().insert(this);
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() {  // NOLINT(bugprone-exception-escape): unloading throws nothing
    close();
    all().erase(this);
  }

  // Python may never free an engine, whose thread would then compute while the process is taken apart.
  static void unload_all() {
    for (Engine* one : all()) one->unload();
  }

  void close() {
    is_closed_ = true;
    without_gil([&] { unload(); });
  }

  nb::dict describe() {
    const Loaded& own = usable();
    return facts_of(own.model, own.engine.setup(), own.device->info());
  }

  RequestId submit(Tokens prompt, std::optional<int> max_tokens, Tokens end_tokens, engine::Sampling sampling,
                   const std::optional<Tokens>& allowed_tokens, std::optional<int> log_probabilities,
                   int logit_rows, std::vector<int> resume_points, int most_unread, uint64_t cache_group,
                   const Guide* guide) {
    Loaded& own = usable();
    return own.engine.submit({
        .prompt = std::move(prompt),
        .max_tokens = max_tokens,
        .end_tokens = std::move(end_tokens),
        .sampling = std::move(sampling),
        .masker = allowed_tokens ? allowing(*allowed_tokens, own.model.vocabulary()) : nullptr,
        .guide = guide != nullptr ? guide->shared : nullptr,
        .top_log_probabilities = log_probabilities,
        .logit_rows = logit_rows,
        .resume_points = std::move(resume_points),
        .cache_group = cache_group,
        .most_unread = most_unread,
    });
  }

  Update poll(RequestId id, double seconds) {
    Loaded& own = usable();
    if (seconds == 0) return own.engine.poll(id);
    Update update;
    wait([&](engine::Engine& running) { update = running.poll(id, seconds); });
    return update;
  }

  // Nothing once it is closed.
  std::optional<std::vector<RequestId>> wait_for_news(double seconds) {
    std::optional<std::vector<RequestId>> news;
    if (!is_lost()) wait([&](engine::Engine& running) { news = running.wait_for_news(seconds); });
    return news;
  }

  void cancel(RequestId id) {
    if (!is_closed_ && !is_lost()) loaded_->engine.cancel(id);
  }

  nb::dict statistics() {
    const engine::Statistics counted = usable().engine.statistics();
    nb::dict counts;
    counts["running"] = counted.running;
    counts["waiting"] = counted.waiting;
    counts["pages"] = counted.pages;
    counts["used_pages"] = counted.used_pages;
    counts["cached_pages"] = counted.cached_pages;
    counts["steps"] = counted.steps;
    counts["replayed_steps"] = counted.replayed_steps;
    counts["preemptions"] = counted.preemptions;
    counts["prompt_tokens"] = counted.prompt_tokens;
    counts["cached_tokens"] = counted.cached_tokens;
    counts["generated_tokens"] = counted.generated_tokens;
    counts["expert_hits"] = counted.expert_hits;
    counts["experts_copied"] = counted.experts_copied;
    counts["experts_on_cpu"] = counted.experts_on_cpu;
    counts["expert_slots"] = loaded_->engine.setup().cache_slots();
    counts["rounds"] = counted.drafts.rounds;
    counts["drafted_tokens"] = counted.drafts.drafted_tokens;
    counts["accepted_tokens"] = counted.drafts.accepted_tokens;
    return counts;
  }

  // The child of a fork has neither the engine's thread nor a GPU's driver, and any lock may be held there.
  bool is_lost() const { return forks_ != forks_so_far(); }

 private:
  static std::unordered_set<Engine*>& all() {
    static auto& engines = *new std::unordered_set<Engine*>;  // the GIL guards it
    return engines;
  }

  Loaded& usable() {
    if (is_lost()) {
      fail(Status::device_error, is_on_gpu_ ? "a model on a GPU cannot be used after a fork"
                                            : "a reply that began before a fork cannot be read after it");
    }
    if (is_closed_) fail(Status::device_error, "the model is closed");
    return *loaded_;
  }

  void wait(const std::function<void(engine::Engine&)>& call) {
    without_gil([&] {
      const std::shared_lock lock(waiting_);
      if (loaded_) call(loaded_->engine);
    });
  }

  void unload() {
    if (is_lost()) {
      static_cast<void>(loaded_.release());  // NOLINT(bugprone-unused-return-value): it cannot be freed here
      return;
    }
    const std::unique_lock lock(waiting_);
    loaded_.reset();
  }

  std::unique_ptr<Loaded> loaded_;
  std::shared_mutex waiting_;  // held by the calls that are under way without the GIL
  uint32_t forks_ = forks_so_far();
  bool is_on_gpu_ = false;
  bool is_closed_ = false;
};

void define_options(nb::module_& module) {
  nb::class_<engine::Options>(module, "EngineOptions")
      .def(
          "__init__",
          [](engine::Options* self, int context, int sequences, int64_t cache_tokens,
             const std::string& kv_type, std::optional<int> host_layers, size_t gpu_bytes, int threads,
             bool exact, bool batch_invariant, const nb::bytes& draft, int draft_tokens) {
            const TypeInfo* type = find_type(kv_type);
            if (type == nullptr) fail(Status::invalid_argument, "kv_type: expected the name of a type");
            new (self)
                engine::Options{.context = context,
                                .sequences = sequences,
                                .cache_tokens = cache_tokens,
                                .kv_type = type->type,
                                .host_layers = host_layers,
                                .threads = threads,
                                .arithmetic = {exact ? Precision::exact : Precision::fast, batch_invariant},
                                .gpu_budget = gpu_bytes,
                                .draft = {draft.c_str(), draft.size()},
                                .draft_tokens = draft_tokens};
          },
          "context"_a = 0, "sequences"_a = 0, "cache_tokens"_a = 0, "kv_type"_a = "f16",
          "host_layers"_a = nb::none(), "gpu_bytes"_a = 0, "threads"_a = 0, "exact"_a = false,
          "batch_invariant"_a = false, "draft"_a = nb::bytes("auto"), "draft_tokens"_a = 0);
  nb::class_<engine::Sampling>(module, "Sampling")
      .def(
          "__init__",
          [](engine::Sampling* self, float temperature, int top_k, float top_p, float min_p, uint64_t seed,
             float repetition, float presence, float frequency, const std::map<int32_t, float>& biases) {
            new (self)
                engine::Sampling{temperature, top_k, top_p, min_p, seed, repetition, presence, frequency};
            for (const auto& [token, bias] : biases) self->biases.push_back({token, bias});
          },
          "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "seed"_a, "repetition_penalty"_a,
          "presence_penalty"_a, "frequency_penalty"_a, "biases"_a);
}

nb::list tokens_of(const Update& update) {
  nb::list tokens;
  for (const engine::Token& token : update.tokens) {
    nb::dict likeliest;
    for (const engine::RankedToken& other : token.likeliest)
      likeliest[nb::int_(other.id)] = other.log_probability;
    tokens.append(nb::make_tuple(token.id, token.log_probability, likeliest));
  }
  return tokens;
}

std::optional<std::string> ending_of(const Update& update) {
  if (update.ending == engine::Ending::none) return std::nullopt;
  return std::array{"", "end_token", "max_tokens", "context", "cancelled", "failed"}.at(
      static_cast<size_t>(update.ending));
}

void define_update(nb::module_& module) {
  nb::class_<Update>(module, "Update")
      .def_prop_ro("tokens", &tokens_of)
      .def_prop_ro("ending", &ending_of)
      .def_ro("cached_tokens", &Update::cached_tokens)
      .def_ro("read_tokens", &Update::read_tokens)
      .def_prop_ro("drafts",
                   [](const Update& update) {
                     return nb::make_tuple(update.drafts.rounds, update.drafts.drafted_tokens,
                                           update.drafts.accepted_tokens);
                   })
      .def_prop_ro("logits",
                   [](Update& update) {
                     return nb::ndarray<nb::numpy, float>(update.logits.data(), {update.logits.size()});
                   })
      .def("raise_failure", [](const Update& update) {
        if (update.ending == engine::Ending::failed) throw Error(update.status, update.error);
      });
}

void define_lora(nb::module_& module) {
  nb::class_<blocks::Lora>(module, "Lora")
      .def("__init__", [](blocks::Lora* self, std::string label, std::string weight, int64_t first_row,
                          int64_t rows, int64_t rank, const nb::bytes& down, const nb::bytes& up) {
        const auto halves = [](const nb::bytes& bytes) {
          std::vector<uint16_t> values(bytes.size() / sizeof(uint16_t));
          std::copy_n(bytes.c_str(), values.size() * sizeof(uint16_t),
                      reinterpret_cast<char*>(values.data()));
          return values;
        };
        new (self) blocks::Lora{std::move(label), std::move(weight), first_row, rows, rank,
                                halves(down),     halves(up)};
      });
}

}  // namespace

void define_engine(nb::module_& module) {
  define_options(module);
  define_update(module);
  define_lora(module);
  nb::class_<Guide>(module, "Guide")
      .def(nb::init<>())
      .def("exchange", &Guide::exchange)
      .def("close", &Guide::close);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<nb::handle, const std::string&, engine::Options, const nb::callable&,
                    const std::vector<blocks::Lora>&>())
      .def_prop_ro("is_lost", &Engine::is_lost)
      .def("describe", &Engine::describe)
      .def("submit", &Engine::submit, "prompt"_a, "max_tokens"_a.none(), "end_tokens"_a = Tokens(),
           "sampling"_a = engine::Sampling(), "allowed_tokens"_a = nb::none(),
           "log_probabilities"_a = nb::none(), "logit_rows"_a = 0, "resume_points"_a = Tokens(),
           "most_unread"_a = 0, "cache_group"_a = 0, "guide"_a = nb::none())
      .def("poll", &Engine::poll)
      .def("wait_for_news", &Engine::wait_for_news)
      .def("cancel", &Engine::cancel)
      .def("statistics", &Engine::statistics)
      .def("close", &Engine::close);
  module.def("plan", &plan);
  Py_AtExit(&Engine::unload_all);
}

}  // namespace gatefuse::python
