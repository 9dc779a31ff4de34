/* Faults of level 3, and of its extensions. */
#include <pthread.h>
#include <tenon/ext/batch.h>
#include <tenon/ext/routes.h>
#include <tenon/ext/split.h>

#include "planted.h"

#define REAL base->collectives

typedef TenonCommunicator* Comm;

static const TenonBatches* batches;
static const TenonRoutes* routes;
static const TenonSplits* splits;

/* The first group, and a copy of an all_reduce. */
static Comm first;
static TenonGroup group;
static struct {
  TenonLaunch launch;
  TenonCall call;
  TenonBuffer out, in;
  TenonCollective collective;
} held;
static _Atomic int aborted;

static TenonStatus Finish(Context c, Launch l) {
  return base->runtime->stream_wait(c, l->stream, TENON_FOREVER);
}

static void Hold(Launch l, const TenonCollective* a) {
  held.launch = *l, held.call = *a->call, held.out = *a->out, held.in = *a->in,
  held.collective = *a;
  held.launch.label = held.call.collective = "all_reduce", held.call.detail = "";
  held.collective.call = &held.call, held.collective.out = &held.out, held.collective.in = &held.in;
}

static void ReduceHeld(Context c) { REAL->all_reduce(c, first, &held.launch, &held.collective); }

static TenonStatus Create(Context c, const TenonGroup* given, Comm* comm, uint64_t* features) {
  TenonGroup g = *given;
  if (Is("create_declines_silently")) return TENON_DECLINED;
  if (Is("one_rank_declines_alone") && g.rank == 0) return core->fail(TENON_DECLINED, "no link");
  if (Is("timeout_is_in_milliseconds")) g.timeout_ns *= 1000000;
  const TenonStatus status = REAL->create(c, &g, comm, features);
  if (Is("average_is_a_sum")) *features |= TENON_HAS_AVG;
  if (first == NULL) first = *comm, group = g;
  return status;
}

static TenonStatus Destroy(Context c, Comm comm) {
  if (Is("destroy_is_a_barrier")) ReduceHeld(c), Finish(c, &held.launch);
  return REAL->destroy(c, comm);
}

static TenonStatus Abort(Context c, Comm comm, const char* reason) {
  aborted = 1;
  if (Is("abort_only_sets_a_flag")) return TENON_OK;
  if (Is("subgroups_share_their_links")) REAL->abort(c, first, reason);
  return REAL->abort(c, comm, reason);
}

static TenonStatus Query(Context c, Comm comm) {
  if (Is("query_finishes_the_work")) Finish(c, &held.launch);
  return Is("query_hides_failure") ? TENON_OK : REAL->query(c, comm);
}

/* out = op(out, constant). TENON_WHERE puts the constant in the place of each NaN. */
static void Map(Context c, Launch l, const TenonCollective* a, int32_t op, double constant) {
  const int64_t count = (int64_t)a->count, one = 1;
  TenonBuffer flags = {.size = sizeof(flags)};
  core->scratch(l, count, &flags);
  const TenonTensor data = {sizeof(data), a->out, a->dtype, 1, &count, &one};
  const TenonTensor mask = {sizeof(mask), &flags, TENON_BOOL, 1, &count, &one};
  const TenonScalar scalar = {sizeof(scalar), TENON_FLOAT64, 0, constant, 0};
  const TenonOperand x = {sizeof(x), &data, NULL}, y = {sizeof(y), NULL, &scalar},
                     is = {sizeof(is), &mask, NULL};
  const TenonElementwise equal = {sizeof(equal), TENON_EQ, TENON_FLOAT64, &mask, &x, &x,
                                  NULL,          NULL};
  const TenonElementwise choose = {sizeof(choose), op, TENON_FLOAT64, &data, &is, &x, &y, NULL};
  const TenonElementwise apply = {sizeof(apply), op, TENON_FLOAT64, &data, &x, &y, NULL, NULL};
  base->kernels->elementwise(c, l, &equal);
  base->kernels->elementwise(c, l, op == TENON_WHERE ? &choose : &apply);
}

static void* WatchForCtrlC(void* context) {
  while (!core->interrupted()) usleep(50000);
  REAL->abort(context, first, "interrupted");
  return NULL;
}

static TenonStatus AllReduce(Context c, Comm comm, Launch given,
                             const TenonCollective* collective) {
  TenonCollective a = *collective;
  TenonLaunch l = Is("collectives_use_their_own_stream") ? Elsewhere(c, given) : *given;
  if (Is("collective_is_its_own_label")) l.label = a.call->collective;
  if (held.launch.stream == NULL) Hold(&l, &a);
  TenonCall call = *a.call;
  if (Is("calls_are_not_compared")) call.detail = "", a.call = &call;
  if (Is("all_reduce_moves_nothing")) return TENON_OK;
  if (Is("failed_group_skips_its_work") && aborted) return TENON_OK;
  if (Is("empty_collective_is_refused") && a.count == 0)
    return core->fail(TENON_INVALID, "no data");
  if (Is("store_is_kept")) core->store_set(group.store, "address", "here", 4);
  if (Is("each_stream_has_its_own_order") && l.stream != held.launch.stream)
    return Hold(&l, &a), Defer(c, l.stream, ReduceHeld);
  if (Is("average_is_a_sum") && a.reduction == TENON_AVG) a.reduction = TENON_SUM;
  if (Is("extremes_skip_nan")) Map(c, &l, &a, TENON_WHERE, 0);
  const TenonStatus status = REAL->all_reduce(c, comm, &l, &a);
  if (Is("ranks_round_differently")) Map(c, &l, &a, TENON_MUL, 1 + group.rank * 0x1p-24);
  if (Is("watchdog_polls_for_ctrl_c")) {
    pthread_t watchdog;
    pthread_create(&watchdog, NULL, WatchForCtrlC, c);
    return Finish(c, &l) == TENON_OK ? TENON_OK : core->fail(TENON_INTERRUPTED, "interrupted");
  }
  if (Is("collectives_always_block") || (Is("blocking_call_is_deaf") && a.call->may_block))
    return Finish(c, &l);
  return status;
}

static TenonStatus AllGather(Context c, Comm comm, Launch l, const TenonCollective* collective) {
  TenonCollective a = *collective;
  if (Is("in_place_input_comes_first") && a.in->memory == a.out->memory) a.in = a.out;
  return REAL->all_gather(c, comm, l, &a);
}

static TenonStatus Broadcast(Context c, Comm comm, Launch l, const TenonCollective* collective) {
  TenonCollective a = *collective;
  if (Is("broadcast_ignores_root")) a.root = 0;
  return REAL->broadcast(c, comm, l, &a);
}

static TenonStatus Exchange(Context c, Comm comm, Launch given, const TenonExchange* exchange) {
  const TenonLaunch l = Is("exchanges_use_their_own_stream") ? Elsewhere(c, given) : *given;
  TenonExchange a = *exchange;
  TenonCall call = *a.call;
  TenonTransfer transfers[16];
  const TenonTransfer* list[16];
  for (int32_t i = 0; i < a.count; ++i) {
    transfers[i] = *a.transfers[i], list[i] = &transfers[i];
    if (Is("lengths_have_16_bits")) transfers[i].bytes &= 0xffff;
    if (Is("messages_are_padded")) transfers[i].bytes = (transfers[i].bytes + 7) / 8 * 8;
    if (Is("tags_are_ignored")) transfers[i].tag = 0;
    if (Is("source_is_not_written")) transfers[i].source = NULL;
  }
  a.transfers = list, a.call = &call;
  if (Is("exchanges_queue_with_collectives"))
    return call.may_block = 1, routes->exchange_in_order(c, comm, &l, &a);
  if (!Is("receives_come_first")) return REAL->exchange(c, comm, &l, &a);
  for (int32_t i = exchange->count; i-- > 0;)
    a.transfers = &list[i], a.count = 1, REAL->exchange(c, comm, &l, &a);
  return TENON_OK;
}

static TenonStatus GatherBatch(Context c, Comm comm, Launch l, const TenonBatch* batch) {
  TenonBatch a = *batch;
  if (Is("gather_takes_128_entries") && a.count > 128) a.count = 128;
  return batches->all_gather(c, comm, l, &a);
}

static TenonStatus ReduceBatch(Context c, Comm comm, Launch l, const TenonBatch* batch) {
  TenonBatch a = *batch;
  if (Is("reduce_takes_128_entries") && a.count > 128) a.count = 128;
  if (Is("widening_knows_one_float") && a.in_dtype == TENON_BFLOAT16 && a.dtype == TENON_FLOAT32)
    a.in_dtype = TENON_FLOAT16;
  return batches->reduce_scatter(c, comm, l, &a);
}

static TenonStatus QueryRoute(Context c, Comm comm, int32_t is_send, int32_t peer) {
  const TenonStatus status = routes->query(c, comm, is_send, peer);
  return Is("failed_route_stays_pending") && status != TENON_OK ? TENON_PENDING : status;
}

static TenonStatus OpenRoute(Context c, Comm comm, int32_t is_send, int32_t peer, void* token) {
  char nothing[TENON_ROUTE_TOKEN_BYTES] = {0};
  return routes->open(c, comm, is_send, peer, Is("token_is_not_written") ? nothing : token);
}

static TenonStatus Split(Context c, Comm parent, int32_t color, const TenonGroup* given, Comm* comm,
                         uint64_t* features) {
  TenonGroup g = given != NULL ? *given : group;
  if (Is("split_keeps_the_parents_order")) g.rank = group.rank / 2;
  return splits->split(c, parent, color, given != NULL ? &g : NULL, comm, features);
}

void PlantInCollectives(TenonCollectives* t) {
  static TenonBatches own_batches;
  static TenonRoutes own_routes;
  static TenonSplits own_splits;
  t->create = Create, t->destroy = Destroy, t->abort = Abort, t->query = Query;
  t->all_reduce = AllReduce, t->all_gather = AllGather, t->broadcast = Broadcast,
  t->exchange = Exchange;
  if (Is("all_to_all_is_a_gather")) t->all_to_all = AllGather;
  batches = BaseExtension(TENON_EXT_BATCH);
  own_batches = (TenonBatches){batches->extension, batches->features, GatherBatch, ReduceBatch};
  Offer(&own_batches.extension);
  routes = BaseExtension(TENON_EXT_ROUTES), splits = BaseExtension(TENON_EXT_SPLIT);
  if (routes == NULL) return;
  own_routes = (TenonRoutes){routes->extension, OpenRoute, QueryRoute, routes->exchange_in_order};
  if (Is("exchange_in_order_uses_routes")) own_routes.exchange_in_order = Exchange;
  own_splits = (TenonSplits){splits->extension, Split};
  Offer(&own_routes.extension), Offer(&own_splits.extension);
}
