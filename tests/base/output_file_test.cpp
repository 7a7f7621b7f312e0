#include "base/output_file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>

#include "support/file_helpers.h"

namespace gatefuse {
namespace {

namespace fs = std::filesystem;

void save(const std::string& path, const std::string& text) {
  OutputFile file(path);
  file.write(text.data(), text.size());
  file.commit();
}

TEST(OutputFile, ReplacesOnlyOnCommit) {
  const Scratch folder;
  OutputFile file(folder.write("out", "old"));
  EXPECT_EQ(folder.entries(), 1);
  file.write("new!", 4);
  EXPECT_EQ(folder.read("out"), "old");
  file.commit();
  EXPECT_EQ(folder.read("out"), "new!");
  EXPECT_EQ(folder.entries(), 1);
}

TEST(OutputFile, LeavesNothingWithoutCommit) {
  const Scratch folder;
  OutputFile(folder / "out").write("new", 3);
  EXPECT_EQ(folder.entries(), 0);
}

TEST(OutputFile, KeepsTheOldFileWhenSpaceRunsOut) {
  const Scratch folder;
  OutputFile file(folder.write("out", "old"));
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1 << 20, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  expect_error(Status::io_error, "out: cannot write", [&] { file.write(std::vector<std::byte>(2 << 20)); });
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  expect_error(Status::io_error, "has failed", [&] { file.commit(); });
  EXPECT_EQ(folder.read("out"), "old");
  EXPECT_EQ(folder.entries(), 1);
}

TEST(OutputFile, KeepsPermissionsAndLinks) {
  const Scratch folder;
  fs::permissions(folder.write("real", "old"), fs::perms(0640));
  fs::create_symlink("real", folder / "link");
  fs::create_symlink("later", folder / "dangling");
  save(folder / "link", "new");
  save(folder / "dangling", "made");
  EXPECT_TRUE(fs::is_symlink(folder / "link"));
  EXPECT_EQ(folder.read("real"), "new");
  EXPECT_EQ(fs::status(folder / "real").permissions(), fs::perms(0640));
  EXPECT_EQ(folder.read("later"), "made");
}

TEST(OutputFile, TakesTheLongestNameAndNoBytes) {
  const Scratch folder;
  const std::string path = folder.write(std::string(255, 'n'), "old");
  OutputFile(path).commit();
  EXPECT_EQ(fs::file_size(path), 0);
}

TEST(OutputFile, WritesIntoAPipe) {
  const Scratch folder;
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  const int reader = open((folder / "pipe").c_str(), O_RDONLY | O_NONBLOCK);
  save(folder / "pipe", "abc");
  std::string received(3, ' ');
  EXPECT_EQ(read(reader, received.data(), 3), 3);
  close(reader);
  EXPECT_EQ(received, "abc");
  EXPECT_TRUE(fs::is_fifo(folder / "pipe"));
}

// As in `gatefuse ... --output /dev/stdout >> log`.
TEST(OutputFile, ContinuesAnOpenDescriptor) {
  const Scratch folder;
  const int log = open(folder.write("log", "first ").c_str(), O_WRONLY | O_APPEND);
  fs::create_symlink(join_text("/dev/fd/", log), folder / "stdout");
  save(folder / "stdout", "second");
  close(log);
  EXPECT_EQ(folder.read("log"), "first second");
}

TEST(OutputFile, RefusesBadPathsAtOnce) {
  const Scratch folder;
  fs::create_symlink("loop", folder / "loop");
  for (const std::string& path : {folder / "none/out", folder / "", folder / "none/", folder / "loop"}) {
    expect_error(Status::io_error, path + ": cannot write", [&] { const OutputFile file(path); });
  }
  expect_error(Status::io_error, "empty", [] { const OutputFile file(""); });
}

TEST(OutputFile, RespectsWriteProtection) {
  const Scratch folder;
  fs::permissions(folder / "", fs::perms::all);
  fs::permissions(folder.write("out", "old"), fs::perms(0444));
  const auto try_as_a_user = [&] {
    constexpr uid_t nobody = 65534;
    if (geteuid() == 0 && setuid(nobody) != 0) _exit(2);  // root may write any file
    save(folder / "other", "new");
    expect_error(Status::io_error, "Permission denied", [&] { save(folder / "out", "new"); });
    _exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(try_as_a_user(), testing::ExitedWithCode(0), "");
  EXPECT_EQ(folder.read("out"), "old");
}

TEST(OutputFile, LeavesNothingWhenASignalEndsTheProcess) {
  const Scratch folder;
  const auto interrupt = [&](int number) {
    std::signal(number, SIG_DFL);
    OutputFile first(folder.write("out", "old"));
    OutputFile second(folder / "other");
    first.write("new", 3);
    second.write("new", 3);
    std::raise(number);
  };
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    EXPECT_EXIT(interrupt(number), testing::KilledBySignal(number), "");
    EXPECT_EQ(folder.entries(), 1);
    EXPECT_EQ(folder.read("out"), "old");
  }
}

// As under nohup.
TEST(OutputFile, LeavesAnIgnoredSignalIgnored) {
  const Scratch folder;
  const auto usual = std::signal(SIGHUP, SIG_IGN);
  OutputFile file(folder / "out");
  file.write("new", 3);
  std::raise(SIGHUP);
  file.commit();
  std::signal(SIGHUP, usual);
  EXPECT_EQ(folder.read("out"), "new");
}

}  // namespace
}  // namespace gatefuse
