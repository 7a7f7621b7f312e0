// A subcommand, as data. Only command.cpp includes the argument parser, which is slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace gatefuse::cli {

// Exit codes.
inline constexpr int succeeded = 0;
inline constexpr int failed = 1;  // an error, or a wrong result
inline constexpr int misused = 2;

struct Option {
  std::string name;   // "--name", or "NAME" for a positional argument
  std::string value;  // what the help calls the value; empty for a flag
  std::string help;
  // It holds the default. A vector takes a list with commas.
  std::variant<bool*, int64_t*, double*, std::string*, std::optional<std::string>*, std::vector<int64_t>*,
               std::vector<std::string>*>
      target;
  double lowest = 0;  // of a number
  double highest = 0;
  std::vector<std::string> choices;  // of a string; empty allows any
  std::string excludes;              // the name of an earlier option
  bool required = false;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Option> options;
  std::function<int()> run;  // gives the exit code; it keeps the options' targets alive
  std::vector<Command> subcommands;
};

// Parses the arguments, runs the command that they name and reports its errors. Gives the exit code.
int run_program(const Command& program, int argument_count, char** arguments);

}  // namespace gatefuse::cli
