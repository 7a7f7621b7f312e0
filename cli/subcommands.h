// Each is defined in the file of its name, and listed in main.cpp.
#pragma once

#include "command.h"

namespace gatefuse::cli {

Command moe_command();
Command bench_moe_command();
Command bench_model_command();
Command bench_engine_command();
Command bench_drafts_command();
std::vector<Command> bench_rows_commands();
Command bench_attention_command();
Command bench_cached_attention_command();
Command bench_sample_command();
Command check_command();
Command inspect_command();
Command devices_command();
Command formats_command();

}  // namespace gatefuse::cli
