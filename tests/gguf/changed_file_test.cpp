// A file that is overwritten or cut short while it is in use gives an error, and the process lives.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "gatefuse/gatefuse.hpp"
#include "gatefuse/model.h"
#include "gguf/file.h"
#include "support/file_helpers.h"
#include "support/tiny_language_model.h"

namespace gatefuse {
namespace {

namespace fs = std::filesystem;
using Change = std::function<void(const Scratch&)>;

std::string contents(uint64_t seed) { return as_text(TinyLanguageModel("qwen3moe").seeded(seed).to_bytes()); }

// All that the C API makes of a file, on the CPU.
struct Users {
  explicit Users(const Scratch& folder) {
    const std::string path = folder.write("model", contents(1));
    // A write within the same tick of the clock would have the same time.
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(10));
    auto options = GF_INIT(gf_device_options);
    options.threads = 3;
    gf_device_open("cpu", &options, &device);
    gf_gguf_open(path.c_str(), &file);
    gf_model_open(file, device, nullptr, &model);
    gf_gguf_load_moe(file, 1, 0, device, &layer, &weights);
    layer.x = gf::dense(x.data(), GF_F32, {1, TinyModel::hidden});
    layer.out = gf::dense(out.data(), GF_F32, {1, TinyModel::hidden});
    execution.workspace = workspace.data();
    execution.workspace_bytes = workspace.size();
    const gf_operator* call = &layer.op;
    gf_record(device, &call, 1, &execution, &recording);
  }
  Users(const Users&) = delete;
  Users& operator=(const Users&) = delete;
  ~Users() {
    gf_recording_close(recording);
    gf_weights_close(weights);
    gf_model_close(model);
    gf_gguf_close(file);
    gf_device_close(device);
  }

  void expect_of_all(gf_status status) {
    for (const int count : {5, 1}) {
      const std::array<int32_t, 5> ids{1, 2, 3, 4, 299};
      const gf_feed feed{sizeof(gf_feed), 0, ids.data(), count, 1, logits.data()};
      gf_model_truncate(model, 0, 0);
      EXPECT_EQ(gf_model_step(model, &feed, 1), status) << gf_last_error();
    }
    EXPECT_EQ(gf_run(device, &layer.op, &execution), status);
    EXPECT_EQ(gf_replay(recording), status);
    EXPECT_EQ(gf_memory_upload(device, x.data(), layer.router.data, 4, nullptr), status);
    gf_value value{};
    EXPECT_EQ(gf_gguf_value(file, 0, nullptr, &value), status);
    gf_tensor tensor{};
    EXPECT_EQ(gf_gguf_tensor(file, 0, nullptr, &tensor), status);
    gf_model* second = nullptr;
    EXPECT_EQ(gf_model_open(file, device, nullptr, &second), status);
    gf_model_close(second);
  }

  gf_device* device = nullptr;
  gf_gguf* file = nullptr;
  gf_model* model = nullptr;
  gf_weights* weights = nullptr;
  gf_recording* recording = nullptr;
  gf_moe_layer layer = GF_MOE_LAYER_INIT;
  gf_execution execution = GF_INIT(gf_execution);
  std::vector<std::byte> workspace = std::vector<std::byte>(1 << 22);
  std::array<float, TinyModel::hidden> x{};
  std::array<float, TinyModel::hidden> out{};
  std::array<float, TinyLanguageModel::vocabulary> logits{};
};

TEST(ChangedFile, IsAnErrorOfEveryUse) {
  for (const Change& change : std::initializer_list<Change>{
           [](const Scratch& folder) { folder.write("model", contents(2)); },
           [](const Scratch& folder) { std::fstream(folder / "model").seekp(9000) << "in place"; },
           [](const Scratch& folder) { fs::resize_file(folder / "model", 9000); },
           [](const Scratch& folder) { fs::resize_file(folder / "model", 0); }}) {
    const Scratch folder;
    Users users(folder);
    users.expect_of_all(GF_OK);
    change(folder);
    users.expect_of_all(GF_IO_ERROR);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "model: the file was overwritten or cut short",
                        gf_last_error());
  }
}

TEST(ChangedFile, RenamingAndDeletingChangeNothing) {
  for (const Change& change : std::initializer_list<Change>{
           [](const Scratch& folder) { fs::rename(folder.write("new", contents(2)), folder / "model"); },
           [](const Scratch& folder) { fs::rename(folder / "model", folder / "old"); },
           [](const Scratch& folder) { fs::permissions(folder / "model", fs::perms::owner_read); },
           [](const Scratch& folder) { fs::remove(folder / "model"); }}) {
    const Scratch folder;
    Users users(folder);
    users.expect_of_all(GF_OK);
    const auto logits = users.logits;
    change(folder);
    users.expect_of_all(GF_OK);
    EXPECT_EQ(users.logits, logits);
  }
}

TEST(ChangedFile, ZerosThatWereReadAreNotForgotten) {
  const Scratch folder;
  const std::string path = folder.write("data", std::string(1 << 17, 'a'));
  const auto written = fs::last_write_time(path);
  const MappedFile file(path);
  fs::resize_file(path, 0);
  EXPECT_EQ(file.bytes().back(), std::byte{0});
  fs::last_write_time(folder.write("data", std::string(1 << 17, 'a')), written);
  expect_error(Status::io_error, "can no longer be read", [&] { check_source(file.bytes().data()); });
}

// In a new process, with ours installed after `handler`.
void fault_elsewhere(void (*handler)(int)) {
  std::signal(SIGBUS, handler);
  const volatile char* foreign = nullptr;
  std::optional<MappedFile> ours;
  {
    const Scratch folder;
    ours.emplace(folder.write("ours", "a"));
    const int descriptor = open(folder.write("foreign", "a").c_str(), O_RDONLY);
    foreign = static_cast<char*>(mmap(nullptr, 1, PROT_READ, MAP_SHARED, descriptor, 0));
    fs::resize_file(folder / "foreign", 0);
  }
  _exit(*foreign);
}

TEST(ChangedFile, OtherBusErrorsGoWhereTheyWentBefore) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(fault_elsewhere([](int) { _exit(42); }), testing::ExitedWithCode(42), "");
  EXPECT_EXIT(fault_elsewhere(SIG_DFL), testing::KilledBySignal(SIGBUS), "");
  EXPECT_EXIT(fault_elsewhere(SIG_IGN), testing::KilledBySignal(SIGBUS), "");
}

}  // namespace
}  // namespace gatefuse
