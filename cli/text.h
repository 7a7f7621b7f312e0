// Text for people to read.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace gatefuse::cli {

std::string joined(std::span<const std::string> items, std::string_view separator = ", ");

// Three or four significant digits, and a unit where there is one.
std::string number_text(double value);
std::string bytes_text(double bytes);
std::string duration_text(double seconds);
std::string error_text(double relative_error);
std::string share_text(double fraction);
std::string count_text(long long count, std::string_view noun);  // "1 token", "2 tokens"

// All printing escapes its text.
void print_line(std::string_view text = {});
void print_field(std::string_view label, std::string_view text);  // in two columns
void print_to_standard_error();  // from now on, as standard output carries data
// On standard error.
void print_warning(std::string_view text);
void print_error(std::string_view text);

class Table {
 public:
  // `alignment` has an 'l' or an 'r' for each column.
  explicit Table(std::string alignment) : alignment_(std::move(alignment)) {}
  void add(std::vector<std::string> cells);
  void print() const;

 private:
  std::string alignment_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace gatefuse::cli
