/* Generates for several prompts at once. A prompt is a list of token ids:
 *   generate FILE DEVICE 1,2,3 1,2,4,5
 */
#include <gatefuse/engine.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_PROMPTS = 64, MAX_PROMPT_TOKENS = 4096, MAX_TOKENS = 16 };

typedef struct answer {
  gf_request_id id;
  size_t count;
  gf_token tokens[MAX_TOKENS];
} answer;

static void check(gf_status status) {
  if (status == GF_OK) return;
  fprintf(stderr, "generate: %s\n", gf_last_error());
  exit(1);
}

/* Gives the number of ids, or -1 if the text is no list of them. */
static int32_t parse_ids(const char* text, int32_t* ids) {
  for (int32_t count = 0; count < MAX_PROMPT_TOKENS;) {
    char* end;
    const long id = strtol(text, &end, 10);
    if (end == text || id < 0 || id > INT32_MAX || (*end != ',' && *end != '\0')) break;
    ids[count++] = (int32_t)id;
    if (*end == '\0') return count;
    text = end + 1;
  }
  return -1;
}

/* The token that ends an answer, or -1 if the file names none. */
static int32_t end_token_of(const gf_gguf* file) {
  const int64_t key = gf_gguf_find_key(file, "tokenizer.ggml.eos_token_id");
  gf_value value;
  if (key < 0) return -1;
  check(gf_gguf_value(file, key, NULL, &value));
  return (int32_t)value.integer;
}

/* Gives 0 for a prompt that is refused, which does not disturb the others. */
static gf_request_id submit(gf_engine* engine, int number, const char* text, int32_t end_token) {
  int32_t prompt[MAX_PROMPT_TOKENS];
  gf_request request = GF_INIT(gf_request);
  request.prompt = prompt;
  request.prompt_count = parse_ids(text, prompt);
  if (request.prompt_count < 0) {
    fprintf(stderr, "prompt %d: expected up to %d token ids with commas\n", number, MAX_PROMPT_TOKENS);
    return 0;
  }
  request.max_tokens = MAX_TOKENS;
  request.end_tokens = &end_token;
  request.end_token_count = end_token >= 0;
  request.temperature = 0.8F;
  request.top_k = 40;
  request.seed = 1;
  gf_request_id id;
  if (gf_engine_submit(engine, &request, &id) != GF_OK)
    fprintf(stderr, "prompt %d: %s\n", number, gf_last_error());
  return id;
}

/* Takes the new tokens, and prints the answer once it has ended. */
static gf_ending collect(gf_engine* engine, int number, answer* own) {
  gf_update update = GF_INIT(gf_update);
  check(gf_engine_poll(engine, own->id, 0, own->tokens + own->count, MAX_TOKENS - own->count, &update));
  own->count += (size_t)update.count;
  if (update.ending == GF_ENDING_FAILED) {
    fprintf(stderr, "prompt %d: %s\n", number, gf_last_error());
  } else if (update.ending != GF_ENDING_NONE) {
    printf("answer %d:", number);
    for (size_t index = 0; index < own->count; ++index) printf(" %d", (int)own->tokens[index].id);
    putchar('\n');
  }
  return update.ending;
}

int main(int argc, char** argv) {
  const int prompts = argc - 3;
  if (prompts < 1 || prompts > MAX_PROMPTS) {
    fprintf(stderr, "usage: generate FILE DEVICE ID,ID,... [up to %d prompts]\n", MAX_PROMPTS);
    return 2;
  }
  gf_gguf* file;
  gf_device* device;
  gf_engine* engine;
  check(gf_gguf_open(argv[1], &file));
  check(gf_device_open(argv[2], NULL, &device));
  check(gf_engine_open(file, device, NULL, &engine));
  const int32_t end_token = end_token_of(file);
  gf_gguf_close(file);
  gf_device_close(device); /* the engine keeps what it needs of both */

  static answer answers[MAX_PROMPTS];
  int running = 0;
  for (int number = 0; number < prompts; ++number) {
    answers[number].id = submit(engine, number, argv[3 + number], end_token);
    running += answers[number].id != 0;
  }

  int failures = prompts - running;
  while (running > 0) {
    gf_request_id id;
    size_t count;
    check(gf_engine_wait(engine, INFINITY, &id, 1, &count));
    for (int number = 0; number < prompts && count == 1; ++number) {
      if (answers[number].id != id) continue;
      const gf_ending ending = collect(engine, number, &answers[number]);
      running -= ending != GF_ENDING_NONE;
      failures += ending == GF_ENDING_FAILED;
    }
  }
  gf_engine_close(engine);
  return failures != 0;
}
