// The launches that the attention operators are made of.
#pragma once

#include "backends/cuda/attention/arguments.h"
#include "backends/cuda/launcher.h"

namespace gatefuse::cuda::attention {

// Copies `from` to the dense `to`, rounded to its 16-bit type and padded with zeros.
void launch_conversion(Launcher& launcher, const Heads& from, const Tensor& to);

// Fills the first `items` entries of pass.list, and partition.target of pass.split_list. If `counters` is
// given, it gets a 0 and the count of items.
void launch_listing(Launcher& launcher, const Pass& pass, int64_t items, int* counters);

// `type` is that of the matrix units' operands, F16 or BF16. Q8_0 stands for F16 from a cache that lands
// packed.
template <Type type>
void launch_general(Launcher& launcher, const Pass& pass, Form form, int64_t items);

// Multiplies in F16. The form `warpgroups` needs aligned queries, and keys and values that are aligned and of
// 16 bits, or land packed.
template <bool latent>
void launch_large(Launcher& launcher, const LargePass& pass, LargeForm form, int64_t items);

void launch_slim(Launcher& launcher, const Pass& pass, int64_t items);

// Finishes the rows whose keys were split. If there is a gate, it applies that to all rows of the pass.
void launch_merge(Launcher& launcher, const Pass& pass, int64_t items, const View& gate);
void launch_gate(Launcher& launcher, const Problem& problem, const View& gate);

// Whether bulk tensor copies can read the view.
bool suits_bulk_copies(const Heads& heads);
// Works through a list whose rows are the queries of one head. q, k and v have one 16-bit type, or q
// is F16 and the cache lands packed.
void launch_hopper(Launcher& launcher, const Pass& pass, int64_t items, int* counters);

}  // namespace gatefuse::cuda::attention
