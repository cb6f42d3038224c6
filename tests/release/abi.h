// Compares our declarations with a vendor's, by what the calling convention sees.
#include <stddef.h>
#include <stdint.h>

// What a pointer leads to, where one side says: 0 for void and for opaque handles.
template <class T, class = void> constexpr size_t size_of = 0;
template <class T> constexpr size_t size_of<T, decltype(void(sizeof(T)))> = sizeof(T);
template <class T> constexpr size_t target_size = 0;
template <class T> constexpr size_t target_size<T *> = size_of<T>;

template <class Ours, class Theirs>
constexpr bool passes_alike =
    sizeof(Ours) == sizeof(Theirs) && __is_floating_point(Ours) == __is_floating_point(Theirs) &&
    !__is_class(Theirs) && target_size<Ours> == target_size<Theirs>;

template <class Result, class... Ours, class TheirResult, class... Theirs>
constexpr bool alike(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
    return passes_alike<Result, TheirResult> && (passes_alike<Ours, Theirs> && ...);
}

#define SAME_CALL(ours, theirs)                                                                    \
    static_assert(alike((ours) nullptr, (decltype(&theirs))nullptr), #theirs);
#define SAME_DECLARATION(name, ...) SAME_CALL(int (*)(__VA_ARGS__), name)
#define SAME_VALUE(ours, theirs) static_assert((long long)(ours) == (long long)(theirs), #ours);
#define SAME_SIZE(ours, theirs)                                                                    \
    static_assert(sizeof(ours) == sizeof(theirs) && alignof(ours) == alignof(theirs), #ours);
#define SAME_FIELD(ours, field, theirs, their_field)                                               \
    static_assert(offsetof(ours, field) == offsetof(theirs, their_field) &&                        \
                      sizeof(((ours *)0)->field) == sizeof(((theirs *)0)->their_field),            \
                  #field);
