#include "progress.h"

#include <algorithm>
#include <cstdio>

#include "base/error.h"
#include "base/terminal.h"
#include "base/text.h"

namespace gatefuse::cli {
namespace {

bool showing = false;

}  // namespace

void show_progress(std::string_view activity, size_t done, size_t total) {
  const int columns = terminal_columns();
  if (columns == 0) return;
  std::string line;
  if (total != 0) {
    constexpr size_t width = 20;
    const size_t filled = std::min(done, total) * width / total;
    line = join_text("[", std::string(filled, '#'), std::string(width - filled, '.'), "] ", done, "/", total,
                     " ");
  }
  line += activity;
  std::fflush(stdout);
  // A line that wraps could not be erased.
  std::fprintf(stderr, "\r%s\x1b[K", printable(printable(line), std::max(columns - 4, 0)).c_str());
  showing = true;
}

void clear_progress() {
  if (showing) std::fputs("\r\x1b[K", stderr);
  showing = false;
}

}  // namespace gatefuse::cli
