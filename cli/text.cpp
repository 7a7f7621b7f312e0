#include "text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

#include "base/text.h"
#include "progress.h"

namespace gatefuse::cli {
namespace {

bool diverted = false;

size_t width(std::string_view text) {
  return std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

void complain(const char* kind, std::string_view text) {
  clear_progress();
  std::fflush(stdout);
  std::fprintf(stderr, "gatefuse: %s: %s\n", kind, printable(text).c_str());
}

}  // namespace

std::string joined(std::span<const std::string> items, std::string_view separator) {
  return fmt::format("{}", fmt::join(items, separator));
}

std::string number_text(double value) {
  const double size = std::abs(value);
  return fmt::format("{:.{}f}", value, size >= 1000 ? 0 : size >= 10 ? 1 : 2);
}

std::string bytes_text(double bytes) {
  if (bytes < 1000) return fmt::format("{:.0f} B", bytes);
  constexpr std::array units{"kB", "MB", "GB", "TB"};
  size_t unit = 0;
  bytes /= 1000;
  for (; bytes >= 1000 && unit + 1 < units.size(); ++unit) bytes /= 1000;
  return fmt::format("{} {}", number_text(bytes), units[unit]);
}

std::string duration_text(double seconds) {
  if (seconds >= 1) return number_text(seconds) + " s";
  return seconds >= 1e-3 ? number_text(seconds * 1e3) + " ms" : number_text(seconds * 1e6) + " µs";
}

std::string error_text(double relative_error) { return fmt::format("{:.2e}", relative_error); }

std::string share_text(double fraction) { return fmt::format("{:.0f}%", 100 * fraction); }

std::string count_text(long long count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

void print_line(std::string_view text) {
  clear_progress();
  std::fprintf(diverted ? stderr : stdout, "%s\n", printable(text).c_str());
  std::fflush(stdout);  // a run that is cut short keeps what it has printed
}

void print_field(std::string_view label, std::string_view text) {
  print_line(fmt::format("{:<10} {}", label, text));
}

void print_to_standard_error() { diverted = true; }

void print_warning(std::string_view text) { complain("warning", text); }

void print_error(std::string_view text) { complain("error", text); }

void Table::add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = printable(cell);
  cells.resize(alignment_.size());
  rows_.push_back(std::move(cells));
}

void Table::print() const {
  // One very long cell must not widen every row.
  constexpr size_t widest = 60;
  std::vector<size_t> widths(alignment_.size());
  for (const auto& row : rows_) {
    for (size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], std::min(width(row[column]), widest));
    }
  }
  for (const auto& row : rows_) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - std::min(width(row[column]), widths[column]), ' ');
      line += alignment_[column] == 'r' ? padding + row[column] : row[column] + padding;
      line += "  ";
    }
    print_line(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

}  // namespace gatefuse::cli
