#pragma once

#include "backend/backend.h"

namespace gatefuse::cpu {

Backend backend();

}  // namespace gatefuse::cpu
