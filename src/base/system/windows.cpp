// Every call to Windows. Text is UTF-8 in the rest of gatefuse, and UTF-16 from here on.
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
// These need the one above.
#include <fcntl.h>
#include <io.h>
#include <shellapi.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "base/cpu_allowance.h"
#include "base/cpu_features.h"
#include "base/error.h"
#include "base/file_pages.h"
#include "base/guarded_pages.h"
#include "base/host.h"
#include "base/mapped_file.h"
#include "base/output_file.h"
#include "base/pages.h"
#include "base/portable.h"
#include "base/process.h"
#include "base/shared_library.h"
#include "base/terminal.h"
#include "base/text.h"

namespace gatefuse {
namespace {

constexpr size_t page_bytes = 4096;
constexpr DWORD any_sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

using OwnedHandle = std::unique_ptr<void, decltype([](HANDLE handle) { CloseHandle(handle); })>;

std::wstring wide(const std::string& text) {
  const int bytes = static_cast<int>(text.size());
  std::wstring result(bytes, L'\0');
  result.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), bytes, result.data(), bytes));
  return result;
}

std::string narrow(std::wstring_view text) {
  const int units = static_cast<int>(text.size());
  std::string result(3 * text.size(), '\0');
  result.resize(
      WideCharToMultiByte(CP_UTF8, 0, text.data(), units, result.data(), 3 * units, nullptr, nullptr));
  return result;
}

// The result of a call that fills a buffer with a path and returns its length. Empty if that fails.
template <class Filler>
std::wstring path_from(const Filler& fill) {
  constexpr DWORD longest = 32768;
  std::wstring path(longest, L'\0');
  const DWORD length = fill(path.data(), longest);
  path.resize(length < longest ? length : 0);
  return path;
}

// Absolute, and in the form that may be longer than 260 characters.
std::wstring system_path(const std::string& path) {
  std::wstring full = path_from(
      [&](wchar_t* text, DWORD room) { return GetFullPathNameW(wide(path).c_str(), room, text, nullptr); });
  if (full.starts_with(LR"(\\?\)") || full.starts_with(LR"(\\.\)")) return full;
  return full.starts_with(LR"(\\)") ? LR"(\\?\UNC)" + full.substr(1) : LR"(\\?\)" + full;
}

std::string last_reason() {
  const DWORD code = GetLastError();
  std::array<wchar_t, 512> text{};
  FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK,
                 nullptr, code, 0, text.data(), text.size(), nullptr);
  std::string reason = narrow(text.data());
  reason.erase(reason.find_last_not_of(". \r\n") + 1);
  return reason.empty() ? join_text("error ", code) : reason;
}

// Null if it fails. A folder opens too, so that the caller can name it.
OwnedHandle open_file(const std::string& path, DWORD access, DWORD sharing, DWORD creation = OPEN_EXISTING) {
  HANDLE file = CreateFileW(system_path(path).c_str(), access, sharing, nullptr, creation,
                            FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  return OwnedHandle(file != INVALID_HANDLE_VALUE ? file : nullptr);
}

bool is_folder(HANDLE file) {
  BY_HANDLE_FILE_INFORMATION facts{};
  return GetFileInformationByHandle(file, &facts) && (facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0;
}

MEMORYSTATUSEX memory_status() {
  MEMORYSTATUSEX status{sizeof(status)};
  GlobalMemoryStatusEx(&status);
  return status;
}

}  // namespace

// ---- The machine ----

int cpu_allowance() {
  DWORD_PTR allowed = 0;
  DWORD_PTR present = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
  // A mask covers one group of up to 64 processors.
  return allowed != present ? std::popcount(allowed)
                            : static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

bool system_grants_tiles() { return false; }
bool cpu_has_neon_dot_products() { return false; }

std::string host_processor_name() {
  std::array<wchar_t, 256> name{};
  DWORD bytes = sizeof(name);
  if (RegGetValueW(HKEY_LOCAL_MACHINE, LR"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)",
                   L"ProcessorNameString", RRF_RT_REG_SZ, nullptr, name.data(), &bytes) != ERROR_SUCCESS)
    return "processor";
  std::string text = narrow(name.data());
  return text.erase(text.find_last_not_of(' ') + 1);
}

size_t host_memory_bytes(const std::string& /*root*/) {
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION job{};
  QueryInformationJobObject(nullptr, JobObjectExtendedLimitInformation, &job, sizeof(job), nullptr);
  const DWORD limits = job.BasicLimitInformation.LimitFlags;
  size_t bytes = memory_status().ullTotalPhys;
  if ((limits & JOB_OBJECT_LIMIT_JOB_MEMORY) != 0) bytes = std::min(bytes, job.JobMemoryLimit);
  if ((limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY) != 0) bytes = std::min(bytes, job.ProcessMemoryLimit);
  return bytes;
}

size_t host_available_bytes() { return std::min<size_t>(memory_status().ullAvailPhys, host_memory_bytes()); }

size_t host_cache_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(bytes / sizeof(parts[0]));
  if (!GetLogicalProcessorInformation(parts.data(), &bytes)) return 0;
  size_t largest = 0;
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache) largest = std::max<size_t>(largest, part.Cache.Size);
  }
  return largest;
}

// ---- The process and its console ----

uint32_t forks_so_far() { return 0; }

std::vector<std::string> begin_program(int count, char** /*arguments*/) {
  // The shell goes on with the same console.
  static const UINT code_page = GetConsoleOutputCP();
  SetConsoleOutputCP(CP_UTF8);
  std::atexit([] { SetConsoleOutputCP(code_page); });
  wchar_t** given = CommandLineToArgvW(GetCommandLineW(), &count);
  std::vector<std::string> arguments;
  for (const wchar_t* argument : std::span(given, count)) arguments.push_back(narrow(argument));
  LocalFree(given);
  return arguments;
}

int terminal_columns() {
  HANDLE console = GetStdHandle(STD_ERROR_HANDLE);
  DWORD mode = 0;
  CONSOLE_SCREEN_BUFFER_INFO screen{};
  const bool redraws = GetConsoleMode(console, &mode) &&
                       SetConsoleMode(console, mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) &&
                       GetConsoleScreenBufferInfo(console, &screen);
  return redraws ? screen.srWindow.Right - screen.srWindow.Left + 1 : 0;
}

// The current folder is not searched, since anyone may have put a library there.
void* find_library_symbol(std::initializer_list<const char*> libraries, const char* symbol) {
  for (const char* name : libraries) {
    HMODULE library = LoadLibraryExW(wide(name).c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
    if (library == nullptr) continue;
    if (FARPROC address = GetProcAddress(library, symbol)) return reinterpret_cast<void*>(address);
    FreeLibrary(library);
  }
  return nullptr;
}

void* find_vulkan_entry() { return find_library_symbol({"vulkan-1.dll"}, "vkGetInstanceProcAddr"); }

// ---- Memory ----

void* allocate_pages(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* memory = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (memory == nullptr) fail(Status::out_of_memory, "cannot allocate ", bytes, " bytes of host memory");
  return memory;
}

// These too take memory only once they are written, but count against the size of the page file at once.
void* reserve_pages(size_t bytes) { return allocate_pages(bytes); }

void free_pages(void* memory, size_t /*bytes*/) {
  if (memory != nullptr) VirtualFree(memory, 0, MEM_RELEASE);
}

// They need a privilege that users do not have.
void prefer_huge_pages(void* /*memory*/, size_t /*bytes*/) {}

std::shared_ptr<std::byte> allocate_guarded(size_t bytes, GuardedEnd end) {
  const size_t usable = round_up(bytes, page_bytes);
  void* mapping = VirtualAlloc(nullptr, usable + 2 * page_bytes, MEM_RESERVE, PAGE_NOACCESS);
  if (mapping == nullptr) fail(Status::out_of_memory, "cannot map ", bytes, " bytes of host memory");
  std::byte* first = static_cast<std::byte*>(mapping) + page_bytes;
  std::shared_ptr<std::byte> memory(end == GuardedEnd::front ? first : first + (usable - bytes),
                                    [mapping](std::byte*) { free_pages(mapping, 0); });
  if (usable != 0 && VirtualAlloc(first, usable, MEM_COMMIT, PAGE_READWRITE) == nullptr)
    fail(Status::out_of_memory, "cannot allocate ", bytes, " bytes of host memory");
  return memory;
}

// ---- Mapped files ----

// Nobody can write to the file while this is open, so there is nothing to check.
struct WatchedFile {
  OwnedHandle handle;
};

void EndWatch::operator()(WatchedFile* file) const { delete file; }
void check_source(const void* /*address*/) {}
void Sources::add(const void* /*address*/) {}
void Sources::check() const {}

std::shared_ptr<const std::byte> map_for_pinning(std::span<const std::byte> range) {
  return {range.data(), [](const std::byte* /*start*/) {}};
}

MappedFile::MappedFile(const std::string& path) {
  if (path.empty()) fail(Status::io_error, "expected a file's path, got an empty one");
  const auto give_up = [&](const char* action) {
    const std::string reason = last_reason();
    fail(Status::io_error, printable(path), ": cannot ", action, ": ", reason);
  };
  OwnedHandle file = open_file(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE);
  if (!file) give_up("open");
  const bool is_on_disk = GetFileType(file.get()) == FILE_TYPE_DISK;
  if (!is_on_disk || is_folder(file.get())) {
    fail(Status::io_error, printable(path), ": expected a file, got ",
         is_on_disk ? "a folder" : "a pipe or a device, which cannot be mapped");
  }
  LARGE_INTEGER size{};
  if (!GetFileSizeEx(file.get(), &size)) give_up("open");
  if (size.QuadPart == 0) return;
  const OwnedHandle section(CreateFileMappingW(file.get(), nullptr, PAGE_WRITECOPY, 0, 0, nullptr));
  void* memory = section ? MapViewOfFile(section.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
  if (memory == nullptr) give_up("map");
  memory_ = {static_cast<std::byte*>(memory), Unmap{static_cast<size_t>(size.QuadPart)}};
  watch_.reset(new WatchedFile{std::move(file)});
}

void MappedFile::Unmap::operator()(std::byte* memory) const { UnmapViewOfFile(memory); }

void allow_private_writes(std::span<const std::byte> range) {
  DWORD earlier = 0;
  if (!range.empty() &&
      !VirtualProtect(const_cast<std::byte*>(range.data()), range.size(), PAGE_WRITECOPY, &earlier))
    fail(Status::out_of_memory, "cannot make a mapping writable: ", last_reason());
}

// Unlocking pages that were never locked takes them out of the working set.
void release_mapped_pages(std::span<const std::byte> range) {
  if (!range.empty()) VirtualUnlock(const_cast<std::byte*>(range.data()), range.size());
}

void request_mapped_pages(std::span<const std::byte> range) {
  WIN32_MEMORY_RANGE_ENTRY entry{const_cast<std::byte*>(range.data()), range.size()};
  PrefetchVirtualMemory(GetCurrentProcess(), 1, &entry, 0);
}

bool is_in_mapped_file(const void* address) {
  MEMORY_BASIC_INFORMATION region{};
  return VirtualQuery(address, &region, sizeof(region)) != 0 && region.Type == MEM_MAPPED;
}

void evict_file_pages(std::span<const std::byte> range) {
  if (is_in_mapped_file(range.data())) release_mapped_pages(range);
}

bool path_exists(const std::string& path) { return open_file(path, 0, any_sharing) != nullptr; }

// ---- Files that are written ----

struct TemporaryName {
  std::wstring path;
};

namespace {

std::mutex names_mutex;
std::set<const TemporaryName*> names;

// Runs on a thread of its own, and leaves it to the next handler to end the process.
BOOL WINAPI remove_unfinished(DWORD /*event*/) {
  const std::lock_guard lock(names_mutex);
  for (const TemporaryName* name : names) DeleteFileW(name->path.c_str());
  return FALSE;
}

HANDLE handle_of(int descriptor) { return reinterpret_cast<HANDLE>(_get_osfhandle(descriptor)); }
int descriptor_of(OwnedHandle file) {
  return _open_osfhandle(reinterpret_cast<intptr_t>(file.release()), _O_WRONLY);
}

}  // namespace

std::unique_ptr<TemporaryName, ForgetName> remove_if_interrupted(const std::string& path) {
  [[maybe_unused]] static const BOOL installed = SetConsoleCtrlHandler(remove_unfinished, TRUE);
  std::unique_ptr<TemporaryName, ForgetName> name(new TemporaryName{system_path(path)});
  const std::lock_guard lock(names_mutex);
  names.insert(name.get());
  return name;
}

void ForgetName::operator()(TemporaryName* name) const {
  const std::lock_guard lock(names_mutex);
  names.erase(name);
  delete name;
}

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
  if (path_.empty()) fail(Status::io_error, "expected a path to write to, got an empty one");
  OwnedHandle old = open_file(path_, GENERIC_WRITE, any_sharing);
  if (!old && GetLastError() != ERROR_FILE_NOT_FOUND) give_up();
  if (old && GetFileType(old.get()) != FILE_TYPE_DISK) {
    descriptor_ = descriptor_of(std::move(old));
    return;
  }
  if (old && is_folder(old.get())) fail(Status::io_error, printable(path_), ": cannot write: it is a folder");
  // The handle knows where links lead.
  target_ = narrow(path_from([&](wchar_t* text, DWORD room) {
    return old ? GetFinalPathNameByHandleW(old.get(), text, room, 0) : 0;
  }));
  if (target_.empty()) target_ = narrow(system_path(path_));
  // Only a trial, so that a process that is killed before it writes leaves nothing behind.
  open_temporary();
  discard();
}

OutputFile::~OutputFile() { discard(); }

void OutputFile::open_temporary() {
  static std::atomic<unsigned> serial = 0;
  while (descriptor_ < 0) {
    const std::string name = join_text(target_.substr(0, target_.rfind('\\')), "\\.gatefuse-",
                                       GetCurrentProcessId(), "-", serial++);
    removal_ = remove_if_interrupted(name);
    if (OwnedHandle file = open_file(name, GENERIC_WRITE, FILE_SHARE_DELETE, CREATE_NEW)) {
      temporary_ = name;
      descriptor_ = descriptor_of(std::move(file));
      if (descriptor_ < 0) give_up();
    } else if (GetLastError() != ERROR_FILE_EXISTS) {
      give_up();
    }
  }
}

void OutputFile::write(std::span<const std::byte> bytes) {
  if (closed_) fail(Status::io_error, printable(path_), ": cannot write: it was committed or has failed");
  if (descriptor_ < 0) open_temporary();
  for (DWORD written = 0; !bytes.empty(); bytes = bytes.subspan(written)) {
    const auto piece = static_cast<DWORD>(std::min<size_t>(bytes.size(), 1 << 24));
    if (!WriteFile(handle_of(descriptor_), bytes.data(), piece, &written, nullptr)) give_up();
  }
}

void OutputFile::commit() {
  write({});
  if (!target_.empty() && !FlushFileBuffers(handle_of(descriptor_))) give_up();
  _close(std::exchange(descriptor_, -1));
  if (!target_.empty() &&
      !MoveFileExW(wide(temporary_).c_str(), wide(target_).c_str(), MOVEFILE_REPLACE_EXISTING))
    give_up();
  temporary_.clear();
  removal_.reset();
  closed_ = true;
}

// No path names it here.
bool OutputFile::is_standard_output() const { return false; }

void OutputFile::discard() {
  if (descriptor_ >= 0) _close(std::exchange(descriptor_, -1));
  if (!temporary_.empty()) DeleteFileW(wide(temporary_).c_str());
  temporary_.clear();
  removal_.reset();
}

void OutputFile::give_up() {
  const std::string reason = last_reason();
  discard();
  closed_ = true;
  fail(Status::io_error, printable(path_), ": cannot write: ", reason);
}

}  // namespace gatefuse
