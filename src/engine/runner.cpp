#include "engine/runner.h"

#include <utility>

#include "base/interruption.h"
#include "models/draft_model.h"

namespace gatefuse::engine {
namespace {

constexpr int most_logit_copiers = 8;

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
      weights_(weights::place(model_.weights, setup_.placement, device, progress)),
      buffers_(
          model_, setup_, [this](size_t bytes) { return keep(device_.reserve(bytes)); },
          [this](size_t bytes) { return keep(device_.allocate(bytes)); }),
      stream_(device.create_stream()),
      execution_{stream_.get(), buffers_.workspace, setup_.workspace_bytes},
      uploads_(device, stream_.get()),
      // A CPU's own threads would compete with these.
      logit_reader_(
          device, stream_.get(), buffers_.logits,
          device.info().host_memory ? 1 : std::min({setup_.threads, setup_.sequences, most_logit_copiers})) {
  if (setup_.placement.needs_host()) {
    host_layers_.emplace(model_.weights, weights_, setup_.placement, device, execution_, setup_.chunk_tokens,
                         setup_.threads, setup_.arithmetic);
    setup_.text += host_layers_->remark();
  }
  if (!weights_.host_tables.empty())
    host_lookups_.emplace(weights_, device, stream(), setup_.chunk_tokens, setup_.threads);
  for (Handle& memory : host_draws_)
    memory = device.allocate_staging(Draws::most_bytes(setup_.chunk_tokens) + Buffers::draft_bytes);
  const Tensor& counters = buffers_.state.counters();
  uploads_.add(counters.data, std::vector<int32_t>(counters.columns()));
  uploads_.flush();
  check_files(model_);
}

Runner::~Runner() {
  try {
    device_.synchronize(stream());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed uses no memory any more
  }
}

void Runner::check_file() {
  if (host_layers_) host_layers_->check();
  if (reads_file()) check_files(model_);
}

blocks::Pass Runner::pass_of(program::Program& program, const StepShape& shape) const {
  Packer packer(buffers_.arguments);
  return {program,           weights_,
          buffers_.state,    Step::of_shape(shape).pack(packer),
          setup_.arithmetic, blocks::head_type_for(device_.info(), setup_.arithmetic, shape.tokens)};
}

program::Program Runner::emit_drafts() const {
  program::Program program(buffers_.activations);
  draft_program_.value().emit(pass_of(program, shape_));
  return program;
}

std::vector<std::vector<program::Segment>> Runner::emit(const StepShape& shape) const {
  program::Program program(buffers_.activations);
  const blocks::Pass pass = pass_of(program, shape);
  const Tensor rows = model_.emit_layers(pass);
  std::vector<std::vector<program::Segment>> all;
  for (int first = 0; first == 0 || first < shape.outputs; first += setup_.logit_rows()) {
    const int count = std::min(setup_.logit_rows(), shape.outputs - first);
    if (count != 0) model_.emit_head(pass, rows.slice(0, first, count), buffers_.logits.slice(0, 0, count));
    all.push_back(program.take_segments());
  }
  return all;
}

Runner::Parts Runner::compile(const std::vector<program::Segment>& segments, bool records) {
  Parts parts;
  for (const program::Segment& segment : segments) {
    if (records && !segment.operations.empty()) {
      parts.push_back(device_.record(segment.operations, execution_));
    } else {
      for (const Operation& operation : segment.operations)
        parts.emplace_back([this, operation] { device_.run(operation, execution_); });
    }
    if (const std::optional<MoeLayer> layer = segment.on_host) {
      if (!host_layers_) fail(Status::internal, "a layer is on the host, though none was placed there");
      parts.emplace_back([&host = *host_layers_, own = *layer] { host.run(own); });
    }
    if (const std::optional<program::Lookup> lookup = segment.lookup)
      parts.emplace_back([this, own = *lookup] { host_lookups_.value().run(own); });
  }
  return parts;
}

Runner::Compiled Runner::compile(const StepShape& shape, bool records) {
  Compiled compiled;
  for (const std::vector<program::Segment>& segments : emit(shape))
    compiled.push_back(compile(segments, records));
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
  if (host_layers_) host_layers_->begin_step();
  shape_ = step.shape();
  // Dense attention is faster, so the steps that it can serve have a shape of their own.
  if (step.longest() <= model_.state.dense_tokens) shape_.reach = model_.state.dense_tokens;
  Packer packer(buffers_.arguments);
  const Tensor ids = step.pack(packer).ids;
  draft_program_.emplace(model_, buffers_, step, shape_, packer);
  draws_ = Draws(step.outputs(), model_.vocabulary());
  samples_ = buffers_.sampler.operations(step.outputs(), buffers_.logits, draws_.at(buffers_.draws), packer,
                                         shape_.has_drafts ? ids : Tensor{});
  buffers_.state.apply(changes, device_, stream(), uploads_);
  uploads_.add(buffers_.arguments, packer.bytes());
  uploads_.flush();
  queue_carried(step.carried(), ids);

  // A recording would save a CPU nothing on a prompt, and could not tell its progress.
  const bool is_slow = computes_on_host() && shape_.tokens != shape_.sequences && !shape_.has_drafts;
  compiled_ = is_slow ? nullptr : recordings_.find(shape_, [&] { return compile(shape_, true); });
  if (compiled_ == nullptr) {
    unrecorded_ = compile(shape_, false);
    compiled_ = &unrecorded_;
  } else {
    ++replayed_steps_;
  }
  if (is_slow && progress) return run_reporting(compiled_->front(), progress);
  for (const auto& part : compiled_->front()) part();
}

Results Runner::queue_draws(const Step& step) {
  uploads_.flush();
  std::swap(host_draws_[0], host_draws_[1]);
  Tensor drafts = drafts_;
  drafts.data = static_cast<std::byte*>(host_draws_[0].get()) + draws_.bytes();
  for (size_t piece = 0; piece < samples_.size(); ++piece) {
    if (piece != 0) {
      for (const auto& part : compiled_->at(piece)) part();
    }
    device_.run(samples_[piece], execution_);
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
  const auto compiled = [&](bool records) { return compile(emit_drafts().take_segments(), records); };
  const Parts* recorded = draft_recordings_.find(program.shape(), [&] { return compiled(true); });
  const Parts unrecorded = recorded == nullptr ? compiled(false) : Parts();
  for (const auto& part : recorded != nullptr ? *recorded : unrecorded) part();
}

std::vector<Operation> Runner::operations(const StepShape& shape) const {
  std::vector<Operation> all;
  for (const std::vector<program::Segment>& segments : emit(shape)) {
    for (const program::Segment& segment : segments)
      all.insert(all.end(), segment.operations.begin(), segment.operations.end());
  }
  return all;
}

std::vector<StageTime> Runner::profile_last_pass() {
  std::vector<Operation> all = operations(shape_);
  all.insert(all.end(), samples_.begin(), samples_.end());
  return device_.profile(all, execution_);
}

std::vector<StageTime> Runner::profile_last_drafts() {
  return device_.profile(emit_drafts().operations(), execution_);
}

std::vector<float> Runner::last_draft_logits(int depth) {
  const Tensor logits = draft_program_.value().logits(depth);
  std::vector<float> row(logits.columns());
  device_.download(row.data(), logits.data, logits.row_bytes(), stream());
  return row;
}

}  // namespace gatefuse::engine
