#pragma once

#include "backend/backend.h"

namespace gatefuse::reference {

Backend backend();

}  // namespace gatefuse::reference
