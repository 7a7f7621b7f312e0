#include "command.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/process.h"
#include "text.h"

namespace gatefuse::cli {
namespace {

// The parser's own conversions read 010 as octal and let NaN through a range, so numbers are read here.
void assign(const Option& option, const std::string& text, int64_t& target) {
  const char* end = text.data() + text.size();
  const auto [stop, problem] = std::from_chars(text.data(), end, target);
  const auto lowest = static_cast<int64_t>(option.lowest);
  const auto highest = static_cast<int64_t>(option.highest);
  if (problem != std::errc{} || stop != end || target < lowest || target > highest) {
    throw CLI::ValidationError(option.name, join_text("expected a whole number from ", lowest, " to ",
                                                      highest, ", got '", text, "'"));
  }
}

void assign(const Option& option, const std::string& text, double& target) {
  char* stop = nullptr;
  target = std::strtod(text.c_str(), &stop);
  if (text.empty() || *stop != '\0' || !(target >= option.lowest && target <= option.highest)) {
    throw CLI::ValidationError(option.name, join_text("expected a number from ", option.lowest, " to ",
                                                      option.highest, ", got '", text, "'"));
  }
}

void assign(const Option& option, const std::string& text, std::string& target) {
  if (!option.choices.empty() && std::ranges::count(option.choices, text) == 0) {
    throw CLI::ValidationError(option.name,
                               join_text("expected one of ", joined(option.choices), ", got '", text, "'"));
  }
  target = text;
}

void assign(const Option& option, const std::string& text, std::optional<std::string>& target) {
  if (text.empty()) throw CLI::ValidationError(option.name, "expected a value, got an empty string");
  assign(option, text, target.emplace());
}

void assign(const Option& /*option*/, const std::string& /*text*/, bool& target) { target = true; }

template <class Item>
void assign(const Option& option, const std::string& text, std::vector<Item>& target) {
  target.clear();
  for (const std::string& item : CLI::detail::split(text, ',')) {
    assign(option, CLI::detail::trim_copy(item), target.emplace_back());
  }
}

void declare(CLI::App& parser, const Option& option) {
  const auto store = [&option](const std::string& text) {
    std::visit([&](auto* target) { assign(option, text, *target); }, option.target);
  };
  if (option.value.empty()) {
    parser.add_flag_callback(
        option.name, [store] { store({}); }, option.help);
    return;
  }
  const auto store_one = [store](const CLI::results_t& texts) {
    store(texts.back());
    return true;
  };
  CLI::Option* declared = parser.add_option(option.name, store_one, option.help);
  declared->type_name(option.value == option.name ? "" : option.value)->required(option.required);
  if (!option.excludes.empty()) declared->excludes(option.excludes);
}

void declare(CLI::App& parser, const Command& command) {
  for (const Option& option : command.options) declare(parser, option);
  for (const Command& subcommand : command.subcommands) {
    declare(*parser.add_subcommand(subcommand.name, subcommand.summary), subcommand);
  }
  if (!command.subcommands.empty()) parser.require_subcommand(0, 1);
}

int run(const CLI::App& parser, const Command& command, const std::string& parent) {
  for (const Command& subcommand : command.subcommands) {
    if (!parser.got_subcommand(subcommand.name)) continue;
    return run(*parser.get_subcommand(subcommand.name), subcommand,
               parent.empty() ? command.name : parent + " " + command.name);
  }
  if (command.run) return command.run();
  std::fputs(parser.help(parent).c_str(), stderr);
  return misused;
}

int complain(std::string_view message, int exit_code) {
  print_error(message);
  return exit_code;
}

int parse_and_run(const Command& program, int argument_count, char** arguments) {
  CLI::App parser(program.summary, program.name);
  parser.allow_windows_style_options(false);  // a path may begin with a slash there too
  parser.set_version_flag("--version", program.name + " " GATEFUSE_VERSION_TEXT);
  declare(parser, program);
  try {
    const std::vector<std::string> texts = begin_program(argument_count, arguments);
    std::vector<const char*> pointers(texts.size());
    std::ranges::transform(texts, pointers.begin(), [](const std::string& text) { return text.c_str(); });
    parser.parse(static_cast<int>(pointers.size()), pointers.data());
  } catch (const CLI::Success& request) {
    return parser.exit(request);
  } catch (const CLI::ParseError& error) {
    return complain(join_text(error.what(), " (see --help)"), misused);
  }
  return run(parser, program, "");
}

}  // namespace

int run_program(const Command& program, int argument_count, char** arguments) {
  try {
    const int exit_code = parse_and_run(program, argument_count, arguments);
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return exit_code;
    return complain("cannot write to standard output", failed);
  } catch (const std::bad_alloc&) {
    return complain("out of memory; give smaller sizes (see --help)", failed);
  } catch (const std::exception& error) {
    return complain(error.what(), failed);
  }
}

}  // namespace gatefuse::cli
