#include "backends/vulkan/operators.h"

namespace gatefuse::vulkan {

const char* queue(Launcher& launcher, const StreamNorm& call) {
  const StreamArguments arguments{.x = launcher.view(call.x),
                                  .weight = launcher.view(call.weight),
                                  .y = launcher.view(call.y),
                                  .gate = launcher.view(call.gate),
                                  .query = launcher.view(call.query),
                                  .key = launcher.view(call.key),
                                  .result = launcher.view(call.out),
                                  .streams = narrow(call.x.shape[1]),
                                  .overwrite = call.overwrite,
                                  .y_scale = call.y_scale,
                                  .least_affinity = StreamNorm::least_affinity,
                                  .eps = call.eps,
                                  .out_scale = call.out_scale};
  Kernel kernel = make_kernel("stream_norm", launcher.threads_for(call.x.columns() / 8, 512));
  kernel.constants[plain_constant] =
      is_plain({arguments.x, arguments.weight, arguments.y, arguments.query, arguments.key, arguments.result},
               {arguments.gate});
  launcher.launch(kernel, arguments, call.x.rows(), 4 * value_work * arguments.x.columns);
  return "stream norm";
}

}  // namespace gatefuse::vulkan
