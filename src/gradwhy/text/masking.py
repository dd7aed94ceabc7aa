"""Put stars over what looks like a credential. Lengths stay, and so do lines and columns."""

import ast
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

Span = tuple[int, int]

_SHAPES = re.compile(
    r"""(?:(?<![A-Za-z0-9])|(?<=\\[nt]))(
        (?:hf|api_org|gh[pousr]|r8|gsk|npm|dckr_pat)_[A-Za-z0-9]{20,}
      | (?:github_pat_|wandb_v1_|glpat-|pypi-AgE|xox[a-z]-|[sr]k_(?:live|test)_|AIza|ya29\.|GOCSPX-)[\w-]{16,}
      | (?:sk|xai|pplx|nvapi)-[\w-]*[A-Za-z0-9]{16}[\w-]*
      | (?:AKIA|ASIA)[A-Z0-9]{16}
      | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*
    )""",
    re.VERBOSE,
)
_PLACES = [
    _SHAPES,
    re.compile(r"://[^\s/:@'\"]*:([^\s'\"/]+|[^\s'\"\d][^\s'\"@]*)@"),  # a password in an address
    re.compile(r"://([\w-]{20,})@"),
    re.compile(r"(?i)[?&](?:key|sig|[\w-]*signature|[\w-]*credential)=([^\s&'\"]+)"),
    re.compile(r"(?i)(?:hooks\.slack\.com/\w+|discord(?:app)?\.com/api/webhooks)/([\w/-]+)"),
    re.compile(r"\b(?:Bearer|Basic) +((?=[\w.~+/=-]*[\d=])[\w.~+/=-]{8,})"),
    re.compile(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)(?=-----END|\Z)"),
]
# In text that is not parsed: `name = "value"`, `name: value`, `name=value`, `--name value`.
_LABEL = re.compile(r"(?<![\w-])([\w-]+)(['\"]?\]?[ \t]*(?:==|[:=])[ \t]*| +)")
_VALUE = re.compile(r"""[bfru]{0,2}(?:"([^"\n]*)|'([^'\n]*))|([^\s'"&,;(){}\[\]]+)(?![^\s'"&,;)}\]])""")
_PROSE = re.compile(r""""((?:\\.|[^"\\\n])*)"|'((?:\\.|[^'\\\n])*)'|#(.*)""")  # strings and comments
_RUN = re.compile(r"[A-Za-z0-9+/_-]{20,}={0,2}")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase)?|pwd|secret|credentials?|auth|authorization|login"
    r"|(api|access|secret|private|account|app|auth|client|license|wandb|hf|openai|comet)_?(key|token)(_id)?|token)$"
)
# In machine learning a token is mostly a piece of text.
_PLAIN_NAME = re.compile(
    r"(^|_)(pad|padding|eos|bos|sos|unk|cls|sep|mask|start|end|stop|special|next|last|first|image|video|audio"
    r"|blank|oov|init|placeholder|per|class)_token$|(^|_)(forward|backward|first|second|last|single|low|high|band)_pass$"
)
_COMMON_WORDS = ("token", "pass", "auth", "login")  # in a sentence, the word after one of these is no secret
_PLAIN_VALUE = re.compile(r"\s*|<[^<>]*>|\[\w*\]|\$\{?\w+\}?|\{[^{}]*\}|%s|True|False|None")
_TAKES_A_DEFAULT = ("get", "getenv", "setdefault", "putenv", "pop")
_PASSES_ON = ("str", "bytes", "strip", "encode", "decode", "SecretStr", "b64decode")
_TAKES_A_SECRET = re.compile(r"(^|_)(login|authenticate|basic_auth|digest_auth|(set|save)_(\w+_)?(token|password))$")


@functools.lru_cache(maxsize=4096)
def text(unparsed: str) -> str:
    """Of a message, a name, a comment or a piece of a line."""
    return covered(unparsed, in_text(unparsed))


def covered(unmasked: str, spans: Iterable[Span]) -> str:
    characters = list(unmasked)
    for start, end in spans:
        characters[start:end] = ["\n" if character == "\n" else "*" for character in characters[start:end]]
    return "".join(characters)


def in_text(unparsed: str) -> Iterator[Span]:
    for place in _PLACES:
        yield from (match.span(1) for match in place.finditer(unparsed))
    for run in _RUN.finditer(unparsed):
        if _is_random(run[0]):
            yield run.span()
    yield from _labelled(unparsed, is_prose=False)
    for prose in _PROSE.finditer(unparsed):
        group = prose.lastindex or 0
        shift = prose.start(group)
        yield from ((start + shift, end + shift) for start, end in _labelled(prose[group], is_prose=True))


def _labelled(piece: str, is_prose: bool) -> Iterator[Span]:
    """In code, a value without quotes is a variable, and a quote after a label may well close a string."""
    labels = [label for label in _LABEL.finditer(piece) if is_secret_name(label[1])]
    openings = {prose.start() for prose in _PROSE.finditer(piece)} if labels else set()
    for label in labels:
        name, between = label.groups()
        value = _VALUE.match(piece, label.end()) if between.strip() or name.startswith("--") else None
        if not value or not value.lastindex or _PLAIN_VALUE.fullmatch(value[value.lastindex]):
            continue
        if value.lastindex < 3:
            is_secret = is_prose or value.start(value.lastindex) - 1 in openings
        elif re.fullmatch(r"[A-Za-z_][\w.]*", value[3]) and len(re.findall(r"\d+", value[3])) < 2:
            is_secret = is_prose and (between in ("=", " ") or _snake(name) not in _COMMON_WORDS)
        else:
            is_secret = len(value[3]) > 3 and value[3][0] not in "-=`*"
        if is_secret:
            yield value.span(value.lastindex)


def _is_random(run: str) -> bool:
    """Names and paths are made of words and numbers, so they seldom change between the two, or between cases."""
    if re.fullmatch(r"(?i)[0-9a-f]{32,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", run):
        return True  # as the keys of W&B and Kaggle
    is_mixed = min(sum(map(str.isupper, run)), sum(map(str.islower, run))) * 6 > len(run)
    if is_mixed and len(run) >= 36 and "-" not in run and "_" not in run and _is_choppy(run.replace("/", "")):
        return True  # base64, as the keys of AWS
    return any(len(part) >= 20 and _is_choppy(part) for part in re.split(r"[/_-]", run)) or (
        len(run) >= 32 and "/" not in run and len(re.findall(r"[_-]", run)) * 10 < len(run) and _is_choppy(run)
    )


def _is_choppy(part: str) -> bool:
    if re.fullmatch(r"[0-9a-f]*", part):
        return False  # a hash within a path or a name
    if len(re.findall(r"\d+", part)) >= 4 and part in (part.lower(), part.upper()) and len(part) >= 24:
        return True
    words = [word for word in _WORD.findall(part) if len(word) >= 4 and re.search("[aeiouyAEIOUY]", word)]
    pieces = len(_WORD.findall(part)) + len(re.findall(r"\d+", part))
    return pieces * 3.4 > len(part) and sum(map(len, words)) * 2 < len(part)


def _snake(name: str) -> str:
    return "_".join(_WORD.findall(name)).lower()


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    name = _snake(name[-60:])
    return bool(_SECRET_NAME.search(name)) and not _PLAIN_NAME.search(name)


def named_literals(tree: ast.AST) -> Iterator[ast.expr]:
    """The strings that are given to a name such as `token`, on whichever line that stands."""
    for node in ast.walk(tree):
        for name, value in _bindings(node):
            if value is not None and is_secret_name(name):
                yield from _literals(value)


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    match node:
        case ast.Assign(targets, value):
            for target in targets:
                if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                    yield from zip(map(_name, target.elts), value.elts, strict=False)
                yield _name(target), value
        case ast.AnnAssign() | ast.AugAssign() | ast.NamedExpr():
            yield _name(node.target), node.value
        case ast.keyword(arg, value):
            yield arg or "", value
        case ast.Dict(keys, values):
            yield from zip(map(_name, keys), values, strict=True)
        case ast.Compare(left, _, [right]) if not isinstance(left, ast.Constant):
            yield _name(left), right
        case ast.arguments():
            positional = reversed([argument.arg for argument in (*node.posonlyargs, *node.args)])
            yield from zip(positional, reversed(node.defaults), strict=False)
            yield from zip((argument.arg for argument in node.kwonlyargs), node.kw_defaults, strict=True)
        case ast.List(items) | ast.Tuple(items):  # ["--token", "..."]
            yield from ((_name(a), b) for a, b in itertools.pairwise(items) if _name(a).startswith("--"))
        case ast.Call(function, arguments, keywords):
            if _TAKES_A_SECRET.search(_snake(_name(function))):
                yield from (("secret", value) for value in (*arguments, *(k.value for k in keywords if k.arg == "key")))
            elif _name(function) in _TAKES_A_DEFAULT and len(arguments) == 2:
                yield _name(arguments[0]), arguments[1]
            for keyword in keywords:
                if keyword.arg == "default":
                    yield from ((_name(argument), keyword.value) for argument in arguments)


def _name(node: ast.expr | None) -> str:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)):
            return name
        case ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _literals(value: ast.expr) -> Iterator[ast.expr]:
    """Those that can become the value or a part of it, and not those that look it up, as in `environ["TOKEN"]`."""
    waiting = [value]
    while waiting:
        match node := waiting.pop():
            case ast.Constant(str() | bytes() as constant):
                if isinstance(constant, bytes) or not _PLAIN_VALUE.fullmatch(constant):
                    yield node
            case ast.JoinedStr(parts):
                if any(isinstance(part, ast.Constant) for part in parts):
                    yield node
            case ast.BinOp(left, ast.Add() | ast.Mod(), right) | ast.IfExp(_, left, right):
                waiting += [left, right]
            case ast.BoolOp(_, items) | ast.Tuple(items) | ast.List(items):
                waiting += items
            case ast.Call(function, arguments) if _name(function) in _TAKES_A_DEFAULT:
                waiting += arguments[1:]
            case ast.Call(function, arguments) if _name(function) in _PASSES_ON:
                waiting += [function.value] if isinstance(function, ast.Attribute) else []
                waiting += arguments[:1] if _name(function) not in ("encode", "decode", "strip") else []
