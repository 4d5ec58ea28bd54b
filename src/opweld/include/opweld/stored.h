/* Attributes that were saved, perhaps by an earlier version of the op. Part of libopweld.
 *
 * All functions may be called from any thread. One that fails sets *out to NULL, and leaves the
 * reason in opweld_last_error. Results never point into the arguments.
 */
#ifndef OPWELD_STORED_H_
#define OPWELD_STORED_H_

#include "opweld/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* All the attributes of one call, as the op declares them today. */
typedef struct opweld_attrs opweld_attrs;

/* Reads the bytes that opweld_encode or Python's `encode` wrote, at this version or an older one.
 */
OPWELD_EXPORT opweld_status opweld_decode(const opweld_function*, const void* bytes, size_t size,
                                          opweld_attrs** out);

/* Reads the JSON form, {"version": 1, "attrs": {"scale": 2.0}}, from UTF-8 text. */
OPWELD_EXPORT opweld_status opweld_decode_json(const opweld_function*, const char* text,
                                               size_t size, opweld_attrs** out);

/* For formats that keep attributes by name. The names are those of `version`, and what is left out
 * takes that version's default. With NULL names, the values are in that version's order. An int
 * serves as a float, and a string as an enum's member or a dtype's name. */
OPWELD_EXPORT opweld_status opweld_upgrade(const opweld_function*, int32_t version, int32_t count,
                                           const char* const* names, const opweld_value* values,
                                           opweld_attrs** out);

/* The op's attr_count values in the spec's order, ready for an opweld_request. */
OPWELD_EXPORT const opweld_value* opweld_attrs_values(const opweld_attrs*);

/* Takes NULL too. */
OPWELD_EXPORT void opweld_attrs_free(opweld_attrs*);

/* Writes a request's attributes in the lowest version that can express the call. Of its inputs,
 * only which ones are given matters. The bytes are valid until the thread's next opweld_encode. */
OPWELD_EXPORT opweld_status opweld_encode(const opweld_function*, const opweld_request*,
                                          const void** bytes, size_t* size);

#ifdef __cplusplus
}
#endif

#endif /* OPWELD_STORED_H_ */
