#include "capi/request.h"

#include "capi/boundary.h"

namespace gatefuse::capi {
namespace {

template <class Item>
std::vector<Item> copy_of(const Item* items, int32_t count, const char* name) {
  if (count < 0) fail(Status::invalid_argument, name, ": expected a count from 0 on, got ", count);
  if (count == 0) return {};
  return {&required(items, name), items + count};
}

engine::Sampling sampling_of(const gf_request& given) {
  engine::Sampling sampling{
      .temperature = given.temperature,
      .top_k = given.top_k,
      .top_p = given.top_p != 0 ? given.top_p : 1,
      .min_p = given.min_p,
      .seed = given.seed,
      .repetition_penalty = given.repetition_penalty != 0 ? given.repetition_penalty : 1,
      .presence_penalty = given.presence_penalty,
      .frequency_penalty = given.frequency_penalty};
  for (const auto [token, bias] : copy_of(given.biases, given.bias_count, "biases"))
    sampling.biases.push_back({token, bias});
  return sampling;
}

}  // namespace

void MaskCall::run(std::span<const int32_t> answer, std::span<uint32_t> mask) {
  const std::lock_guard lock(mutex_);
  if (function_ == nullptr) fail(Status::invalid_argument, "mask: the request has ended");
  if (const int result = function_(user_, answer.data(), answer.size(), mask.data(), mask.size());
      result != 0)
    fail(Status::invalid_argument, "mask: the function failed with ", result);
}

void MaskCall::revoke() {
  const std::lock_guard lock(mutex_);
  function_ = nullptr;
}

engine::Request request_of(const gf_request& given, const std::shared_ptr<MaskCall>& mask) {
  if (given.max_tokens < GF_PROMPT_ONLY)
    fail(Status::invalid_argument, "max_tokens: expected a count or GF_PROMPT_ONLY, got ", given.max_tokens);
  if (given.likeliest_count < 0 || given.likeliest_count > GF_MAX_LIKELIEST) {
    fail(Status::invalid_argument, "likeliest_count: expected 0 to ", int{GF_MAX_LIKELIEST}, ", got ",
         given.likeliest_count);
  }
  engine::Request request{
      .prompt = copy_of(given.prompt, given.prompt_count, "prompt"),
      .end_tokens = copy_of(given.end_tokens, given.end_token_count, "end_tokens"),
      .sampling = sampling_of(given),
      .resume_points = copy_of(given.resume_points, given.resume_point_count, "resume_points"),
      .cache_group = given.cache_group,
      .most_unread = given.most_unread};
  if (given.max_tokens != 0) request.max_tokens = std::max(given.max_tokens, 0);
  if (given.log_probabilities != 0 || given.likeliest_count != 0)
    request.top_log_probabilities = given.likeliest_count;
  if (mask) request.masker = [mask](auto answer, auto words) { mask->run(answer, words); };
  return request;
}

}  // namespace gatefuse::capi
