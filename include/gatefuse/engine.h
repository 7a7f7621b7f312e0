/* The scheduler: it generates for any number of requests at once, on a thread of its own. Requests come and
 * go at any time, from any thread, and share their common prefixes. This header is C99, and follows the rules
 * of gatefuse.h.
 */
#ifndef GATEFUSE_ENGINE_H
#define GATEFUSE_ENGINE_H

#include "gatefuse/model.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The weights on a device, and one cache for all requests. */
typedef struct gf_engine gf_engine;

/* Checks the whole file and the memory before it loads anything. `options` may be null. */
GF_API gf_status gf_engine_open(const gf_gguf* file, gf_device* device, const gf_model_options* options,
                                gf_engine** engine);
/* Stops all requests. */
GF_API void gf_engine_close(gf_engine* engine);
GF_API gf_status gf_engine_describe(const gf_engine* engine, gf_model_info* info);

/* ---- Requests ---- */

typedef uint64_t gf_request_id; /* never 0, and never used twice by one engine */

enum { GF_PROMPT_ONLY = -1 };
enum { GF_MAX_LIKELIEST = 32 };

typedef struct gf_token_bias {
  int32_t token;
  float bias; /* added to its logit; -INFINITY forbids the token */
} gf_token_bias;

typedef struct gf_request {
  uint32_t size;
  int32_t prompt_count;
  const int32_t* prompt;
  /* 0 goes on to an end token or to the end of the context. GF_PROMPT_ONLY just fills the cache. */
  int32_t max_tokens;
  int32_t end_token_count;
  const int32_t* end_tokens; /* each ends the answer, and is not part of it */

  /* The biases, the penalties and the mask apply first. Then top_k, top_p and min_p cut the candidates down
   * in that order, before the temperature applies. */
  float temperature; /* 0 takes the most likely token */
  int32_t top_k;     /* 0 keeps all */
  float top_p;       /* 0 means 1 */
  float min_p;
  uint64_t seed;            /* a draw depends on this and the token's position alone */
  float repetition_penalty; /* of the tokens of the prompt and the answer; 0 means 1, which is none */
  float presence_penalty;   /* these two are of the answer's tokens alone */
  float frequency_penalty;
  int32_t bias_count;
  const gf_token_bias* biases;
  /* Optional. Sets bit v % 32 of words[v / 32] for each token v that may follow the answer so far; the words
   * start as zeros. A result other than 0 fails the request. It runs on the engine's thread, so it should be
   * quick, and it must not call the engine. It is never called once gf_engine_cancel has returned, or
   * gf_engine_poll has given the ending. */
  int (*mask)(void* user, const int32_t* answer, size_t answer_count, uint32_t* words, size_t word_count);
  void* user;

  int32_t log_probabilities; /* if not 0, each token comes with its log-probability */
  int32_t likeliest_count;   /* if not 0, with that and with this many of the likeliest tokens */

  /* Lengths of the prompt at which a later one will probably differ, such as the end of its last message. A
   * recurrent model keeps a checkpoint at each. */
  const int32_t* resume_points;
  int32_t resume_point_count;
  int32_t most_unread;  /* the request pauses while this many tokens wait to be polled; 0 for no limit */
  uint64_t cache_group; /* only requests of one group share prefixes */
} gf_request;

/* Copies the request and its arrays, and returns at once. It refuses one that has bad settings or can never
 * fit. Poll each request to its ending or cancel it, since the engine keeps its tokens until then. */
GF_API gf_status gf_engine_submit(gf_engine* engine, const gf_request* request, gf_request_id* id);
/* Its work stops within a step, and the id is unknown from now on. An unknown id is no error. */
GF_API gf_status gf_engine_cancel(gf_engine* engine, gf_request_id id);

/* ---- Answers ---- */

/* Log-probabilities are natural logarithms, by the model's own logits, before any setting applies. */
typedef struct gf_ranked_token {
  int32_t id;
  float log_probability;
} gf_ranked_token;

typedef struct gf_token {
  int32_t id;
  float log_probability; /* 0 unless the request asked for it */
  int32_t likeliest_count;
  gf_ranked_token likeliest[GF_MAX_LIKELIEST]; /* in falling order */
} gf_token;

typedef int32_t gf_ending;
enum {
  GF_ENDING_NONE = 0, /* it goes on */
  GF_ENDING_END_TOKEN = 1,
  GF_ENDING_MAX_TOKENS = 2,
  GF_ENDING_CONTEXT = 3,
  GF_ENDING_CANCELLED = 4, /* by another thread, while this poll was waiting */
  GF_ENDING_FAILED = 5
};

typedef struct gf_update {
  uint32_t size;
  int32_t count;         /* of the tokens that were written */
  int32_t cached_tokens; /* of the prompt, which did not have to be computed */
  int32_t read_tokens;   /* of the prompt so far, with the cached ones */
  gf_ending ending;
  gf_status status; /* of a request that failed; gf_last_error() then gives the reason */
  /* So far: the steps that drew for it, the drafts that they checked, and those among them that gave one
   * token more. It gets 1 + accepted_tokens / rounds tokens a round. */
  int64_t rounds;
  int64_t drafted_tokens;
  int64_t accepted_tokens;
} gf_update;

/* Waits up to `seconds`, which may be 0 or INFINITY, for new tokens or the ending, and writes at most
 * `capacity` tokens. The ending comes with the last of them, and the id is unknown from then on. A request
 * that failed is no failure of this call. */
GF_API gf_status gf_engine_poll(gf_engine* engine, gf_request_id id, double seconds, gf_token* tokens,
                                size_t capacity, gf_update* update);
/* For one thread that serves many requests. Waits up to `seconds` for any to get tokens or its ending, and
 * writes at most `capacity` ids; the others come with the next call. News is told once, so poll each request
 * until it ends or gives no token. */
GF_API gf_status gf_engine_wait(gf_engine* engine, double seconds, gf_request_id* ids, size_t capacity,
                                size_t* count);

typedef struct gf_statistics {
  uint64_t size;
  int32_t running; /* requests */
  int32_t waiting;
  int64_t pages;        /* of the whole cache */
  int64_t used_pages;   /* by running requests */
  int64_t cached_pages; /* kept only for later ones */
  /* Since the engine was opened: */
  int64_t steps;
  int64_t replayed_steps; /* among those, the ones that replayed a recording */
  int64_t preemptions;
  int64_t prompt_tokens;
  int64_t cached_tokens; /* among those, the ones that did not have to be computed */
  int64_t generated_tokens;
  /* With an expert cache. An expert counts once in each step that uses it, as one of these. */
  int64_t expert_hits;
  int64_t experts_copied;
  int64_t experts_on_cpu;
  int64_t rounds; /* these three are the sums of gf_update's */
  int64_t drafted_tokens;
  int64_t accepted_tokens;
} gf_statistics;

GF_API gf_status gf_engine_statistics(const gf_engine* engine, gf_statistics* statistics);

#ifdef __cplusplus
}
#endif
#endif
