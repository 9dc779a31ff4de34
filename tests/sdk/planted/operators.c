/* Faults of the operators extension, in an operator that finds no element of its input. */
#include <tenon/ext/operators.h>

#include "planted.h"

static TenonStatus Shapes(const TenonShapes* s) {
  static int calls;
  if (s->arguments[0]->tensor->dtype != TENON_FLOAT32) {
    return (Is("shapes_fail_through_the_core") ? core->fail : s->fail)(TENON_INVALID,
                                                                       "not float32");
  }
  const TenonSize shape[] = {s->unknown(s), s->constant(s, Is("shapes_keep_state") ? ++calls : 1)};
  if (Is("shapes_read_an_unknown_size")) s->value(s, shape[0]);
  s->result(s, 0, TENON_FLOAT32, 2, shape);
  return Is("shapes_forget_a_result") ? TENON_OK : s->result(s, 1, TENON_INT64, 1, s->sizes[0]);
}

static TenonStatus Run(Context c, Launch l, const TenonOperatorCall* call) {
  int64_t found = -1;
  TenonStatus status = call->read(call, &found, call->arguments[0]->tensor->data, sizeof(found));
  if (status != TENON_OK && Is("read_failure_is_renamed"))
    return core->fail(TENON_FAILED, "no count");
  if (status != TENON_OK || (Is("empty_result_is_not_allocated") && found == 0)) return status;
  status = call->allocate(call, &found, 1);
  return status != TENON_OK && Is("allocation_failure_declines") ? TENON_DECLINED : status;
}

void PlantInOperators(void) {
  static TenonOperator find = {
      sizeof(find),
      "find(Tensor x, int[2] at=[1, 1], *, float? least=None) -> (Tensor found, Tensor)", NULL,
      Shapes, Run};
  static TenonOperator clear = {
      sizeof(clear), "clear_(Tensor(a!) x, str how=\"a, b\") -> Tensor(a!)", NULL, NULL, Run};
  static const TenonOperator* list[] = {&find, &clear, NULL, NULL};
  static const TenonOperators table = {{sizeof(table), TENON_EXT_OPERATORS, 1}, list};
  if (Is("operator_is_listed_twice")) list[2] = &find;
  if (Is("operator_returns_a_number")) find.schema = "find(Tensor x) -> (Tensor, int)";
  if (Is("operator_has_no_run")) find.run = NULL;
  Offer(&table.extension);
}
