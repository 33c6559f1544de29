"""NumPy's elementwise operations in CUDA C++. It includes no header, and so compiles quickly.

In a template, {0}, {1} and {2} are operands, {T} is their type, {U} an unsigned type in which they
may overflow, and {f} the suffix of C's function for them. Half precision is computed in single and
rounded after each operation, as in NumPy.
"""

from residency.codegen.scalar_graph import Kind, Node

TYPES: dict[Kind, str] = {
    "b1": "bool",
    "i1": "signed char",
    "i2": "short",
    "i4": "int",
    "i8": "long long",
    "u1": "unsigned char",
    "u2": "unsigned short",
    "u4": "unsigned int",
    "u8": "unsigned long long",
    "f2": "float",
    "f4": "float",
    "f8": "double",
    "c8": "Complex<float>",
    "c16": "Complex<double>",
}

HALF = r"""
struct f2 {
    unsigned short bits;
    f2() = default;
    INLINE f2(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    INLINE f2(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
    INLINE operator float() const {
        float x;
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
        return x;
    }
};
"""

PRELUDE = f"""
#define INLINE __device__ __forceinline__
{HALF}
template <class B, class A> INLINE B bits(A a) {{
    union {{ A from; B to; }} both = {{a}};
    return both.to;
}}
template <class R> struct alignas(2 * sizeof(R)) Complex {{
    R re, im;
    Complex() = default;
    INLINE Complex(R re, R im) : re(re), im(im) {{}}
    template <class S> INLINE explicit Complex(S x) : re(R(x)), im(0) {{}}
    template <class S> INLINE explicit Complex(Complex<S> x) : re(R(x.re)), im(R(x.im)) {{}}
    INLINE explicit operator bool() const {{ return re != 0 || im != 0; }}
    INLINE bool operator==(Complex b) const {{ return re == b.re && im == b.im; }}
    INLINE bool operator!=(Complex b) const {{ return !(*this == b); }}
    INLINE Complex operator+(Complex b) const {{ return Complex(re + b.re, im + b.im); }}
    INLINE Complex operator-(Complex b) const {{ return Complex(re - b.re, im - b.im); }}
    INLINE Complex operator*(Complex b) const {{
        return Complex(re * b.re - im * b.im, re * b.im + im * b.re);
    }}
    // Smith's method, which does not overflow where the quotient would not.
    INLINE Complex operator/(Complex b) const {{
        if (!b) return Complex(re / fabs(b.re), im / fabs(b.im));
        const bool flat = fabs(b.re) >= fabs(b.im);
        const R slope = flat ? b.im / b.re : b.re / b.im;
        const R scale = 1 / (flat ? b.re + b.im * slope : b.im + b.re * slope);
        return flat ? Complex((re + im * slope) * scale, (im - re * slope) * scale)
                    : Complex((re * slope + im) * scale, (im * slope - re) * scale);
    }}
}};
{"".join(f"typedef {name} {kind};" for kind, name in TYPES.items() if kind != "f2")}
// A cast out of range gives what x86-64 does: the least integer of 32 or 64 bits.
template <class T, class R> INLINE T truncated(R x) {{
    const R end = R(sizeof(T) == 8 ? 9223372036854775808.0 : 2147483648.0);
    const bool is_high = sizeof(T) >= 4 && T(-1) > 0 && x >= end;
    const R low = is_high ? x - end : x;
    const u8 least = u8(1) << (sizeof(T) == 8 ? 63 : 31);
    const u8 whole = fabs(low) < end ? (sizeof(T) == 8 ? u8(i8(low)) : u8(i4(low))) : least;
    return T(is_high ? whole ^ least : whole);
}}
template <class R> INLINE R norm2(R x) {{ return x * x; }}
template <class R> INLINE R norm2(Complex<R> x) {{ return x.re * x.re + x.im * x.im; }}
template <class R> INLINE Complex<R> complex_exp(R re, R im) {{
    // In two halves, a length that overflows may still give a part that does not.
    const R length = exp(re > 80 ? re / 2 : re), rest = re > 80 ? length : 1;
    if (im == 0) return Complex<R>(length * rest, im);
    if (re < 0 && isinf(re)) return Complex<R>(0, 0);
    return Complex<R>(length * cos(im) * rest, length * sin(im) * rest);
}}
template <class R> INLINE R scalar_power(R a, R b) {{
    return b == 2 ? a * a : b == R(0.5) ? sqrt(a) : b == -1 ? 1 / a : b == 1 ? a : pow(a, b);
}}
template <class T> INLINE bool wraps(T rest, T b) {{ return rest != 0 && (rest < 0) != (b < 0); }}
template <class T> INLINE T whole_rest(T a, T b) {{
    return b == 0 || (b < 0 && b == T(-1)) ? T(0) : T(a % b);
}}
template <class T> INLINE T floored_rest(T rest, T b) {{ return wraps(rest, b) ? rest + b : rest; }}
template <class T> INLINE T whole_quotient(T a, T b) {{
    if (b == 0) return 0;
    return b < 0 && b == T(-1) ? T(0 - u8(a)) : T(a / b - wraps(T(a % b), b));
}}
template <class R> INLINE R real_rest(R a, R b) {{
    const R rest = fmod(a, b);
    return rest == 0 ? copysign(R(0), b) : floored_rest(rest, b);
}}
template <class R> INLINE R real_quotient(R a, R b) {{
    if (b == 0) return a / b;
    const R rest = fmod(a, b), near = (a - rest) / b - R(wraps(rest, b)), below = floor(near);
    return copysign(near - below > R(0.5) ? below + 1 : below, a / b);
}}
template <class U, class T> INLINE U magnitude(T a) {{ return a < 0 ? 0 - U(a) : U(a); }}
template <class U> INLINE U divisor(U a, U b) {{
    while (a) {{ const U rest = b % a; b = a; a = rest; }}
    return b;
}}
template <class U> INLINE U multiple(U a, U b) {{ return a && b ? a / divisor(a, b) * b : 0; }}
template <class U, class T> INLINE U whole_power(U base, T exponent) {{
    U product = 1;
    for (; exponent > 0; exponent /= 2, base *= base) product *= exponent % 2 ? base : 1;
    return product;
}}
"""

_LIKE_C = """cbrt ceil cos cosh exp exp2 expm1 fabs floor log log10 log1p log2 rint sin sinh sqrt
    tan tanh trunc""".split()
_SIGNS = {"add": "+", "subtract": "-", "multiply": "*"}
_ORDERS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_BITS = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_FITS = "u8({1}) < 8 * sizeof({T})"

#: For each group of dtype kinds, the operations that have a template.
_GROUPS: dict[str, dict[str, str]] = {
    "biufc": {
        "equal": "{0} == {1}",
        "not_equal": "{0} != {1}",
        "logical_and": "bool({0}) && bool({1})",
        "logical_or": "bool({0}) || bool({1})",
        "logical_xor": "bool({0}) != bool({1})",
        "logical_not": "!bool({0})",
        "isnan": "{0} != {0}",
        "positive": "{0}",
        "where": "{0} ? {1} : {2}",
    },
    "biuf": {
        **{name: f"{{0}} {sign} {{1}}" for name, sign in _ORDERS.items()},
        "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
        "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
        "fmax": "{0} > {1} || {1} != {1} ? {0} : {1}",
        "fmin": "{0} < {1} || {1} != {1} ? {0} : {1}",
        "conjugate": "{0}",
        "sign": "{0} != {0} ? {0} : {T}(({0} > 0) - ({0} < 0))",
    },
    "biu": {
        **{name: f"{{U}}({{0}}) {sign} {{U}}({{1}})" for name, sign in (_SIGNS | _BITS).items()},
        **dict.fromkeys(("floor", "ceil", "trunc"), "{0}"),
        "absolute": "magnitude<{U}>({0})",
        "isinf": "false",
        "isfinite": "true",
    },
    "b": {"invert": "!{0}"},
    "iu": {
        "invert": "~{0}",
        "negative": "0 - {U}({0})",
        "square": "{U}({0}) * {U}({0})",
        "reciprocal": "truncated<{T}>(1.0 / f8({0}))",
        "gcd": "divisor(magnitude<{U}>({0}), magnitude<{U}>({1}))",
        "lcm": "multiple(magnitude<{U}>({0}), magnitude<{U}>({1}))",
        "power": "whole_power({U}({0}), {1})",
        "floor_divide": "whole_quotient({0}, {1})",
        "remainder": "floored_rest(whole_rest({0}, {1}), {1})",
        "fmod": "whole_rest({0}, {1})",
        "left_shift": _FITS + " ? {U}({0}) << {1} : 0",
        "right_shift": _FITS + " ? {0} >> {1} : {0} < 0 ? -1 : 0",
    },
    "fc": {
        **{name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()},
        "divide": "{0} / {1}",
        "square": "{0} * {0}",
    },
    "f": {
        **{name: f"{name}{{f}}({{0}})" for name in _LIKE_C},
        **{f"arc{name}": f"a{name}{{f}}({{0}})" for name in ("sin", "cos", "tan")},
        **{f"arc{name}h": f"a{name}h{{f}}({{0}})" for name in ("sin", "cos", "tan")},
        **{
            name: f"{name}{{f}}({{0}}, {{1}})"
            for name in ("copysign", "fmod", "hypot", "nextafter")
        },
        **{name: f"{name}({{0}})" for name in ("isinf", "isfinite", "signbit")},
        **dict.fromkeys(("power", "float_power"), "pow{f}({0}, {1})"),
        **dict.fromkeys(("deg2rad", "radians"), "{0} * {T}(0.017453292519943295)"),
        **dict.fromkeys(("rad2deg", "degrees"), "{0} * {T}(57.29577951308232)"),
        "fma": "fma{f}({0}, {1}, {2})",
        "arctan2": "atan2{f}({0}, {1})",
        "absolute": "fabs{f}({0})",
        "negative": "-{0}",
        "reciprocal": "1 / {0}",
        "floor_divide": "real_quotient({0}, {1})",
        "remainder": "real_rest({0}, {1})",
        "heaviside": "{0} != {0} ? {0} : {0} == 0 ? {1} : {T}({0} > 0)",
        "logaddexp": "{0} == {1} ? {0} + {T}(0.6931471805599453)"
        " : fmax{f}({0}, {1}) + log1p{f}(exp{f}(-fabs{f}({0} - {1})))",
        "logaddexp2": "{0} == {1} ? {0} + 1"
        " : fmax{f}({0}, {1}) + log1p{f}(exp2{f}(-fabs{f}({0} - {1}))) * {T}(1.4426950408889634)",
    },
    "c": {
        "real": "{0}.re",
        "imag": "{0}.im",
        "negative": "{T}(-{0}.re, -{0}.im)",
        "conjugate": "{T}({0}.re, -{0}.im)",
        "absolute": "hypot{f}({0}.re, {0}.im)",
        "exp": "complex_exp({0}.re, {0}.im)",
        "isinf": "isinf({0}.re) || isinf({0}.im)",
        "isfinite": "isfinite({0}.re) && isfinite({0}.im)",
    },
}

#: By operation, and the kind of dtype of its last operand.
TEMPLATES = {
    (operation, kind): template
    for kinds, templates in _GROUPS.items()
    for operation, template in templates.items()
    for kind in kinds
}


def computed_as(kind: Kind) -> Kind:
    return "f4" if kind == "f2" else kind


def converted(text: str, given: Kind, kind: Kind) -> str:
    """A value of one kind, made ready for C's own cast to another."""
    return f"truncated<{kind}>({text})" if given[0] == "f" and kind[0] in "iu" else text


def expression(operation: str, operands: list[str], last: Node, kind: Kind) -> str:
    """A value of `kind`, from operands of which `last` is the last."""
    text, given = operands[0], last.kind
    if (operation, last.operation, given[0]) == ("power", "scalar", "f"):
        text = f"scalar_power({operands[0]}, {operands[1]})"  # NumPy has the same exact routes.
    elif operation == "bits":
        text = f"bits<{kind}>({text})"
    elif operation == "cast":
        text = converted(text, given, kind)
    else:
        text = TEMPLATES[operation, given[0]].format(
            *operands,
            T=computed_as(given),
            U="u8" if given[1:] == "8" else "u4",
            f="" if given in ("f8", "c16") else "f",
        )
    if kind == "f2":
        return f"f4(f2({'f8' if given in ('f8', 'c16') else 'f4'}({text})))"
    return f"{kind}({text})"
