#include "subcommands.h"

int main(int argument_count, char** arguments) {
  using namespace gatefuse::cli;
  Command bench{.name = "bench",
                .summary = "Run a benchmark",
                .subcommands = {bench_moe_command(), bench_model_command(), bench_engine_command(),
                                bench_drafts_command(), bench_attention_command(),
                                bench_cached_attention_command(), bench_sample_command()}};
  for (Command& command : bench_rows_commands()) bench.subcommands.push_back(std::move(command));
  const Command program{.name = "gatefuse",
                        .summary = "Fused kernels for GGUF-quantized Mixture-of-Experts layers",
                        .subcommands = {moe_command(), bench, check_command(), inspect_command(),
                                        devices_command(), formats_command()}};
  return run_program(program, argument_count, arguments);
}
