// The settings that the operators over expert banks share.
#include <numeric>

#include "conformance/cases/setting_list.h"

namespace gatefuse::conformance {

std::vector<Setting> bank_settings(size_t phase) {
  SettingList list(phase + 100);
  for (const int64_t tokens : {1, 9, 65}) {
    list.add_varied({.label = "ids-repeated", .tokens = tokens, .ids = Ids::repeated, .small = tokens == 9});
    for (const Type id_type : {Type::i32, Type::i64}) {
      Setting outside = list.varied({.label = "ids-outside",
                                     .tokens = tokens,
                                     .top_k = 4,
                                     .ids = Ids::outside,
                                     .format = list.next_format(),
                                     .small = tokens == 9});
      outside.id_type = id_type;
      outside.bias = true;
      list.add(outside);
    }
    Setting distant{.label = "bank-4GiB", .tokens = tokens, .experts = 2, .layout = Layout::distant};
    distant.merged = tokens != 9;  // which puts the distance in gate and up, and otherwise in down
    list.add(distant);
  }
  for (const int64_t tokens : {1, 8192}) {
    list.add_varied(
        {.label = "ids-none", .tokens = tokens, .rows = 32, .ids = Ids::none, .small = tokens == 1});
  }
  for (const int64_t tokens : {9, 17, 33, 49, 65, 97, 129, 145, 257}) {
    list.add_varied({.label = "ids-last",
                     .tokens = tokens,
                     .rows = 64,
                     .experts = 33,
                     .top_k = 1,
                     .ids = Ids::last,
                     .format = list.next_format(),
                     .small = tokens == 65});
  }
  const int64_t steps = std::accumulate(staircase_steps.begin(), staircase_steps.end(), int64_t{0});
  list.add_both_precisions({.label = "ids-staircase",
                            .tokens = divide_up(steps, 2),
                            .experts = std::ssize(staircase_steps),
                            .ids = Ids::staircase,
                            .format = list.next_format()});
  for (const int64_t tokens : {8, 64, 300}) {
    list.add_varied({.label = "ids-skewed",
                     .tokens = tokens,
                     .rows = 64,
                     .experts = 128,
                     .top_k = 8,
                     .ids = Ids::skewed});
  }
  for (const int64_t tokens : {1, 3, 40}) {
    list.add_varied({.label = "most-slots",
                     .tokens = tokens,
                     .rows = 32,
                     .columns = 64,
                     .experts = 70,
                     .top_k = max_top_k,
                     .format = Type::q8_0});
    list.add_varied({.label = "most-experts",
                     .tokens = tokens,
                     .rows = 32,
                     .columns = 32,
                     .experts = max_experts,
                     .top_k = 10,
                     .format = Type::q5_0});
  }
  list.add_varied({.label = "many-slots",
                   .tokens = 8192,
                   .rows = 32,
                   .columns = 32,
                   .experts = 16,
                   .top_k = 8,
                   .format = Type::q8_0});
  // A sort that reads four ids at a time has one left over.
  list.add({.label = "odd-slots",
            .tokens = 343,
            .rows = 32,
            .experts = 16,
            .top_k = 3,
            .ids = Ids::outside,
            .format = Type::q8_0,
            .small = true});
  // Enough tiles that each block of a persistent kernel takes several.
  list.add({.label = "many-tiles", .tokens = 400, .experts = 1100, .top_k = 8});
  list.add_varied({.label = "many-tiles",
                   .tokens = 250,
                   .columns = 768,
                   .experts = 150,
                   .top_k = 4,
                   .format = Type::q6_k});
  list.add_varied({.label = "many-tiles",
                   .tokens = 3000,
                   .rows = 64,
                   .columns = 64,
                   .experts = 600,
                   .top_k = 8,
                   .format = Type::q5_0});
  list.add_varied({.label = "many-tiles",
                   .tokens = 5000,
                   .rows = 32,
                   .columns = 64,
                   .experts = 280,
                   .top_k = 8,
                   .format = Type::mxfp4});
  return list.settings;
}

std::vector<Setting> gated_settings(size_t phase) {
  SettingList list(phase + 200);
  for (const int64_t tokens : {1, 6, 70}) {
    for (const ActivationKind kind : {ActivationKind::situ, ActivationKind::swiglu_clamped,
                                      ActivationKind::geglu, ActivationKind::glu, ActivationKind::bilinear}) {
      list.add_varied({.label = "activation",
                       .tokens = tokens,
                       .format = list.next_format(),
                       .activation = {kind},
                       .input_deviation = 3,
                       .small = tokens == 6});
      // Exact, so that a parameter that is ignored shows.
      list.add({.label = "activation-parameters",
                .tokens = tokens,
                .arithmetic = {Precision::exact},
                .activation = {kind, 1.5F, 2, 1.25F, 0.75F}});
    }
    for (int mix = 0; mix < 2; ++mix) {
      list.add_varied({.label = "mixed-formats",
                       .tokens = tokens,
                       .format = list.next_format(),
                       .up_format = list.next_format(),
                       .down_format = list.next_format(),
                       .small = tokens == 6});
    }
    list.add_both_precisions({.label = "range-product-300",
                              .tokens = tokens,
                              .input = Type::f16,
                              .bias = true,
                              .down_deviation = 1e-3F,
                              .bias_mean = 300,
                              .small = tokens == 6});
  }
  return list.settings;
}

}  // namespace gatefuse::conformance
