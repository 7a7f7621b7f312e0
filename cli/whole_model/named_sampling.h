// The sampling settings that the engine's benchmark times, and a check of the tokens that they gave.
#pragma once

#include <string_view>

#include "engine/request.h"

namespace gatefuse::cli {

std::vector<std::string> sampling_names();
// A request with these settings, and no prompt yet.
engine::Request sampling_request(std::string_view name, int64_t vocabulary);

// How far an answer is from one that the request could get from these logits, [tokens, vocabulary]: by how
// much a token's logit falls short of the candidates', or its log-probabilities differ. It is the root mean
// square over the tokens, in standard deviations of the logits, and infinite for a token that was forbidden.
double answer_error(const engine::Request& request, std::span<const engine::Token> answer,
                    std::span<const float> logits);

}  // namespace gatefuse::cli
