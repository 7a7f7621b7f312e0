#include "base/output_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <filesystem>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace gatefuse {
namespace {

// N for a path such as /dev/fd/N, to which /dev/stdout leads. Otherwise -1.
int descriptor_named_by(const std::filesystem::path& path) {
  const std::filesystem::path folder = path.parent_path();
  if (folder != "/dev/fd" && folder != "/proc/self/fd") return -1;
  const std::string name = path.filename();
  const char* end = name.data() + name.size();
  int number = -1;
  return std::from_chars(name.data(), end, number).ptr == end ? number : -1;
}

// Unlike realpath, this also follows a link to a file that does not exist yet. A loop fails later, in stat.
std::filesystem::path follow_links(std::filesystem::path path) {
  for (int hop = 0; hop < 40 && descriptor_named_by(path) < 0; ++hop) {
    std::error_code not_a_link;
    const std::filesystem::path next = std::filesystem::read_symlink(path, not_a_link);
    if (not_a_link) break;
    path = path.parent_path() / next;
  }
  return path;
}

}  // namespace

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
  if (path_.empty()) fail(Status::io_error, "expected a path to write to, got an empty one");
  const std::filesystem::path target = follow_links(path_);
  struct stat status {};
  const bool exists = stat(path_.c_str(), &status) == 0;
  if (!exists && errno != ENOENT) give_up();
  if (const int named = descriptor_named_by(target); named >= 0) {
    // A copy shares the position, so output that the shell redirected or appends stays in order.
    descriptor_ = fcntl(named, F_DUPFD_CLOEXEC, 0);
    if (descriptor_ < 0) give_up();
  } else if (exists && !S_ISREG(status.st_mode)) {
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NOCTTY);
    if (descriptor_ < 0) give_up();
  } else {
    if (exists && access(path_.c_str(), W_OK) != 0) give_up();
    target_ = std::filesystem::absolute(target);
    // Only a trial, so that a process that is killed before it writes leaves nothing behind.
    open_temporary();
    discard();
  }
}

OutputFile::~OutputFile() { discard(); }

void OutputFile::open_temporary() {
  static std::atomic<unsigned> serial = 0;
  struct stat old {};
  const bool replaces = stat(target_.c_str(), &old) == 0;
  while (descriptor_ < 0) {
    const std::string name =
        std::filesystem::path(target_).replace_filename(join_text(".gatefuse-", getpid(), "-", serial++));
    removal_ = remove_if_interrupted(name);
    descriptor_ = open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, replaces ? 0600 : 0666);
    if (descriptor_ >= 0) {
      temporary_ = name;
    } else if (errno != EEXIST) {
      give_up();
    }
  }
  if (!replaces) return;
  // Only root may give a file away, and some file systems have no owners or modes.
  if (fchown(descriptor_, old.st_uid, old.st_gid) != 0) {
    std::ignore = fchown(descriptor_, static_cast<uid_t>(-1), old.st_gid);
  }
  fchmod(descriptor_, old.st_mode & 0777);
}

void OutputFile::write(std::span<const std::byte> bytes) {
  if (closed_) fail(Status::io_error, printable(path_), ": cannot write: it was committed or has failed");
  if (descriptor_ < 0) open_temporary();
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), std::min<size_t>(bytes.size(), 1 << 30));
    if (written >= 0) {
      bytes = bytes.subspan(written);
    } else if (errno != EINTR) {
      give_up();
    }
  }
}

void OutputFile::commit() {
  write({});
  // A full disk or a quota may show only when the data is flushed.
  if (!target_.empty() && fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) give_up();
  if (close(std::exchange(descriptor_, -1)) != 0) give_up();
  if (!target_.empty() && rename(temporary_.c_str(), target_.c_str()) != 0) give_up();
  temporary_.clear();
  removal_.reset();
  closed_ = true;
}

bool OutputFile::is_standard_output() const {
  struct stat own {};
  struct stat standard {};
  if (descriptor_named_by(follow_links(path_)) < 0 || fstat(descriptor_, &own) != 0 ||
      fstat(STDOUT_FILENO, &standard) != 0)
    return false;
  return own.st_dev == standard.st_dev && own.st_ino == standard.st_ino;
}

void OutputFile::discard() {
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
  if (!temporary_.empty()) unlink(temporary_.c_str());
  temporary_.clear();
  removal_.reset();
}

void OutputFile::give_up() {
  const std::string reason = std::generic_category().message(errno);
  discard();
  closed_ = true;
  fail(Status::io_error, printable(path_), ": cannot write: ", reason);
}

}  // namespace gatefuse
