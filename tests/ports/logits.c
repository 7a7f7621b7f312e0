/* Prints a model's logits for the last four tokens of the text of released_state_test.cpp:
 *   logits FILE DEVICE TOKENS
 */
#include <gatefuse/model.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCABULARY = 32, ROWS = 4, MOST_TOKENS = 256 };

static void check(gf_status status) {
  if (status == GF_OK) return;
  fprintf(stderr, "logits: %s\n", gf_last_error());
  exit(1);
}

int main(int count, char** arguments) {
  if (count != 4) return 2;
  int32_t ids[MOST_TOKENS];
  for (int index = 0; index < MOST_TOKENS; ++index) ids[index] = (index * index + 3 * index) % 31;
  gf_gguf* file;
  gf_device* device;
  gf_model* model;
  gf_model_options options = GF_INIT(gf_model_options);
  options.precision = GF_PRECISION_EXACT;
  check(gf_gguf_open(arguments[1], &file));
  check(gf_device_open(arguments[2], NULL, &device));
  check(gf_model_open(file, device, &options, &model));

  /* A prompt, and then a token at a time. */
  const int prompt = atoi(arguments[3]) - ROWS + 1;
  for (int row = 0; row < ROWS; ++row) {
    float logits[VOCABULARY];
    gf_feed feed = GF_INIT(gf_feed);
    feed.tokens = row == 0 ? ids : ids + prompt + row - 1;
    feed.count = row == 0 ? prompt : 1;
    feed.logit_rows = 1;
    feed.logits = logits;
    check(gf_model_step(model, &feed, 1));
    for (int token = 0; token < VOCABULARY; ++token) printf("%.9g\n", logits[token]);
  }
  gf_model_close(model);
  gf_device_close(device);
  gf_gguf_close(file);
  return 0;
}
