#include "engine/runner.h"

#include <utility>

#include "base/cpu_allowance.h"
#include "base/host.h"
#include "base/interruption.h"
#include "models/draft_model.h"

namespace gatefuse::engine {
namespace {

// A CPU's own threads would compete with these, and one row is copied before another thread has woken.
int logit_copiers(const Device& device, const Setup& setup) {
  constexpr int most = 12;
  return device.info().host_memory || setup.sequences == 1 ? 1 : std::min(setup.threads, most);
}

void check_files(const models::Model& model) {
  model.file->check_unchanged();
  if (model.drafter && model.drafter->file) model.drafter->file->check_unchanged();
}

void run_reporting(std::span<const std::function<void()>> parts, const Runner::Progress& progress) {
  size_t done = 0;
  Interruption interruption([&] { progress(static_cast<double>(done) / static_cast<double>(parts.size())); });
  for (const auto& part : parts) {
    part();
    ++done;
    if (!interruption.goes_on()) interruption.rethrow_if_stopped();
  }
}

}  // namespace

Runner::Runner(models::Model model, Device& device, Setup setup, const weights::Progress& progress)
    : model_(std::move(model)),
      device_(device),
      setup_(std::move(setup)),
      stages_(open_stages(progress)),
      buffers_(model_, setup_, stages_.back().state_allocator(), stages_.back().work_allocator()),
      logit_reader_(device, stream(), buffers_.logits, logit_copiers(device, setup_)) {
  for (size_t index = 0; stages_.size() > 1 && index < stages_.size(); ++index)
    handovers_.emplace_back(model_, index == 0 ? stages_.back() : stages_[index - 1], stages_[index],
                            setup_.chunk_tokens);
  if (std::ranges::any_of(stages_, [](const Stage& stage) {
        return stage.host_layers() && stage.host_layers()->stages_experts();
      }))
    setup_.text += "; the experts are not pinned, so the CPU helps to copy them";
  for (Handle& memory : host_draws_)
    memory = device.allocate_staging(Draws::most_bytes(setup_.chunk_tokens) + Buffers::draft_bytes);
  check_files(model_);
}

Runner::~Runner() {
  for (Stage& stage : stages_) stage.finish();
}

std::deque<Stage> Runner::open_stages(const weights::Progress& progress) {
  const auto device_of = [&](const Share* share) -> Device& {
    return share->companion ? *share->companion : device_;
  };
  size_t total = 0;
  int relays = 0;
  for (const Share* share : setup_.shares()) {
    total += share->placement.device_weight_bytes;
    relays += share->placement.cache && device_of(share).info().relays ? 1 : 0;
  }
  const size_t cached_bytes = setup_.cached_file_bytes();
  // A core waits for the GPU, and one for each further relay.
  const int threads = std::clamp(cpu_allowance() - relays, 1, setup_.threads);
  weights::HostExperts* host = cached_bytes == 0 ? nullptr
                                                 : &host_experts_.emplace(model_.weights, setup_.chunk_tokens,
                                                                          threads, setup_.arithmetic);
  // Pinned pages cannot make room for anything else.
  const bool may_pin = cached_bytes <= host_available_bytes() / 8 * 7;

  std::deque<Stage> stages;
  size_t before = 0;
  for (const Share* share : setup_.shares()) {
    stages.emplace_back(model_, setup_, *share, device_of(share), host, may_pin,
                        [&](size_t done, size_t /*own*/) {
                          if (progress) progress(before + done, total);
                        });
    before += share->placement.device_weight_bytes;
  }
  return stages;
}

std::vector<state::PlacedPart> Runner::state_parts() const {
  std::vector<state::PlacedPart> parts;
  for (state::PartId id; id.index < model_.state.parts.size(); ++id.index) {
    const Stage& stage =
        *std::ranges::find_if(stages_, [&](const Stage& one) { return one.state().holds(id); });
    parts.push_back({stage.state()[id], &stage.device(), stage.stream()});
  }
  return parts;
}

void Runner::check_file() {
  // A check also clears its stage's failure, which would otherwise fail the next step.
  std::exception_ptr failure;
  for (Stage& stage : stages_) {
    try {
      stage.check();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
  if (reads_file()) check_files(model_);
}

weights::CacheCounts Runner::expert_counts() const {
  weights::CacheCounts sum;
  for (const Stage& stage : stages_) {
    if (const std::optional<weights::HostLayers>& layers = stage.host_layers()) sum += layers->counts();
  }
  return sum;
}

program::Program Runner::emit_drafts() const {
  program::Program program(stages_.back().scratch_end());
  draft_program_.value().emit(stages_.back().pass_of(program, shape_));
  return program;
}

// Each of the first legs is followed by a handover, and each of the others ends with a pass through the head.
std::vector<Runner::Leg> Runner::emit(const StepShape& shape) const {
  const size_t last = stages_.size() - 1;
  program::Program program(stages_[last].scratch_end());
  blocks::Pass pass = stages_[last].pass_of(program, shape);
  const Tensor x = model_.take_values(pass);
  model_.emit_start(pass, x);
  std::vector<Leg> legs;
  if (last != 0) legs.push_back({last, program.take_segments()});
  size_t block = 0;
  for (size_t index = 0; index < last; ++index) {
    const Stage& stage = stages_[index];
    program::Program its_program(stage.scratch_end());
    blocks::Pass its_pass = stage.pass_of(its_program, shape);
    const size_t first = std::exchange(block, stage.share().portion->end_block);
    model_.emit_blocks(its_pass, model_.take_values(its_pass), first, block);
    legs.push_back({index, its_program.take_segments()});
  }
  const Tensor rows = model_.emit_rest(pass, x, block);
  for (int first = 0; first == 0 || first < shape.outputs; first += setup_.logit_rows()) {
    const int count = std::min(setup_.logit_rows(), shape.outputs - first);
    if (count != 0) model_.emit_head(pass, rows.slice(0, first, count), buffers_.logits.slice(0, 0, count));
    legs.push_back({last, program.take_segments()});
  }
  return legs;
}

Runner::Compiled Runner::compile(const StepShape& shape, bool records) {
  Compiled compiled;
  size_t index = 0;
  for (const auto& [stage, segments] : emit(shape)) {
    if (index == 0 || index > handovers_.size()) compiled.emplace_back();
    stages_[stage].compile(segments, records, compiled.back());
    if (index < handovers_.size())
      compiled.back().emplace_back(
          [&handover = handovers_[index], tokens = shape.tokens] { handover.queue(tokens); });
    ++index;
  }
  return compiled;
}

void Runner::queue_carried(std::span<const Step::Carried> runs, const Tensor& ids) {
  std::vector<Copy> copies;
  for (const auto& [token, output, count, is_drafted] : runs) {
    const auto* source = static_cast<const int32_t*>(is_drafted ? buffers_.drafts : buffers_.draws);
    copies.push_back({static_cast<int32_t*>(ids.data) + token, source + output, count * sizeof(int32_t)});
  }
  if (!copies.empty()) device_.queue_copies(Direction::within, copies, stream());
}

void Runner::queue_pass(const Step& step, const state::Changes& changes, const Progress& progress) {
  shape_ = step.shape();
  // Dense attention is faster, so the steps that it can serve have a shape of their own.
  if (step.longest() <= model_.state.dense_tokens) shape_.reach = model_.state.dense_tokens;
  Packer packer(stages_.back().arguments());
  const Tensor ids = step.pack(packer).ids;
  draft_program_.emplace(model_, buffers_, step, shape_, packer);
  draws_ = Draws(step.outputs(), model_.vocabulary());
  samples_ = buffers_.sampler.operations(step.outputs(), buffers_.logits, draws_.at(buffers_.draws), packer,
                                         shape_.has_drafts ? ids : Tensor{});
  for (Stage& stage : stages_) stage.begin_step(changes, packer);
  queue_carried(step.carried(), ids);

  // A recording would save a CPU nothing on a prompt, and could not tell its progress.
  const bool is_slow = computes_on_host() && shape_.tokens != shape_.sequences && !shape_.has_drafts;
  compiled_ = is_slow ? nullptr : recordings_.find(shape_, [&] { return compile(shape_, true); });
  if (compiled_ == nullptr) {
    // A GPU may run a recording of one token on other kernels, and the first such step must give their bits.
    unrecorded_ = compile(shape_, shape_.tokens == 1);
    compiled_ = &unrecorded_;
  } else {
    ++replayed_steps_;
  }
  if (is_slow && progress) return run_reporting(compiled_->front(), progress);
  for (const auto& part : compiled_->front()) part();
}

Results Runner::queue_draws(const Step& step) {
  uploads().flush();
  std::swap(host_draws_[0], host_draws_[1]);
  Tensor drafts = drafts_;
  drafts.data = static_cast<std::byte*>(host_draws_[0].get()) + draws_.bytes();
  for (size_t piece = 0; piece < samples_.size(); ++piece) {
    if (piece != 0) {
      for (const auto& part : compiled_->at(piece)) part();
    }
    device_.run(samples_[piece], execution());
    if (piece + 1 == samples_.size()) {
      std::vector<Copy> copies{{host_draws_[0].get(), buffers_.draws, draws_.bytes()}};
      if (!drafts.empty()) copies.push_back({drafts.data, drafts_.data, static_cast<size_t>(drafts.bytes())});
      device_.queue_copies(Direction::download, copies, stream());
    }
    logit_reader_.read(step.outputs().subspan(piece * setup_.logit_rows(), samples_[piece].logits.shape[0]));
  }
  return {device_.mark(stream()), draws_.at(host_draws_[0].get()), drafts};
}

void Runner::queue_drafts(const Step& step) {
  const DraftProgram& program = draft_program_.value();
  drafts_ = program.drafts();
  if (program.is_empty()) return;
  if (program.followers()) queue_carried(step.drawn_followers(), program.followers());
  const auto compiled = [&](bool records) {
    Parts parts;
    stages_.back().compile(emit_drafts().take_segments(), records, parts);
    return parts;
  };
  const Parts* recorded = draft_recordings_.find(program.shape(), [&] { return compiled(true); });
  const Parts unrecorded = recorded == nullptr ? compiled(false) : Parts();
  for (const auto& part : recorded != nullptr ? *recorded : unrecorded) part();
}

std::vector<Operation> Runner::Leg::operations() const {
  std::vector<Operation> all;
  for (const program::Segment& segment : segments)
    all.insert(all.end(), segment.operations.begin(), segment.operations.end());
  return all;
}

std::vector<Operation> Runner::operations(const StepShape& shape) const {
  std::vector<Operation> all;
  for (const Leg& leg : emit(shape)) std::ranges::copy(leg.operations(), std::back_inserter(all));
  return all;
}

std::vector<StageTime> Runner::profile_last_pass() {
  std::vector<Leg> legs = emit(shape_);
  legs.back().segments.push_back({{samples_.begin(), samples_.end()}});
  std::vector<StageTime> times;
  for (const Leg& leg : legs) {
    const Stage& stage = stages_[leg.stage];
    for (const auto& [name, seconds] : stage.device().profile(leg.operations(), stage.execution()))
      add_stage_time(times, name.c_str(), seconds);
  }
  return times;
}

std::vector<StageTime> Runner::profile_last_drafts() {
  return device_.profile(emit_drafts().operations(), execution());
}

std::vector<float> Runner::last_draft_logits(int depth) {
  const Tensor logits = draft_program_.value().logits(depth);
  std::vector<float> row(logits.columns());
  device_.download(row.data(), logits.data, logits.row_bytes(), stream());
  return row;
}

}  // namespace gatefuse::engine
