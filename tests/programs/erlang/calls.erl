%% `main MODE` runs one mode for ever, and prints a line first.
%% A comment at the end of a line is a mark by which the tests find that line.
-module(calls).
-export([main/1, chain/1, edges/1, bif/1, allocate/1, deep/1, brief/1, nif/1, dirty/1, switch/1, reload/1, burn/0, burn_dirty/0]).

main([Mode]) ->
    Mode =/= "nif" andalso Mode =/= "dirty" orelse erlang:load_nif(filename:rootname(code:which(calls)), 0),
    Mode =:= "reload" andalso reload(0), % The first round loads the compiler from the disk.
    io:format("ready~n"),
    repeat(list_to_atom(Mode), 1).

repeat(Mode, X) ->
    repeat(Mode, calls:Mode(X) band 65535). % top

chain(X) ->
    report(X) + 1. % chain

report(X) ->
    total(X) + 1. % report

total(X) ->
    spin(100000, X) + 1. % total

-define(MIX(X), ((X * 31 + N) band 65535)).

%% The scheduler takes over after a number of calls, so each call does enough for that to be a tiny part of the time.
spin(0, X) -> X; spin(N, X) -> spin(N - 1, ?MIX(?MIX(?MIX(?MIX(?MIX(?MIX(?MIX(?MIX(X))))))))). % spin

%% Its callees are so short that many samples find a frame that is not filled in yet.
edges(X) -> edges(10000, X) + 1.

edges(0, X) -> X;
edges(N, X) -> edges(N - 1, rights(lefts(X, N), N) band 255).

lefts(X, N) -> left(X) + N + X.
left(X) -> inner(X) + 1.
inner(X) -> X bxor 3.

rights(X, N) ->
    A = X band 15, B = X bor N, C = X bxor N, D = N band 7,
    right(A) + A + B + C + D.
right(X) -> X bxor 5.

%% The binary is made of a few large pieces, so that summing it costs more than making it on any machine.
bif(X) -> erlang:crc32(binary:copy(<<X:8000>>, 20)) + 1.

allocate(X) -> put(X rem 16, build(500, X, [])), X + 1.

build(0, _, List) -> List;
build(N, X, List) -> build(N - 1, X, [{N, X} | List]).

deep(X) -> length(lists:map(fun(N) -> spin(3, N) + X end, lists:seq(1, 100000))) + 1.

brief(X) -> {_, Monitor} = spawn_monitor(fun() -> X end), receive {_, Monitor, _, _, _} -> X end.

nif(X) -> calls:burn() + X.
dirty(X) -> calls:burn_dirty() + X.

burn() -> erlang:nif_error(not_loaded).
burn_dirty() -> erlang:nif_error(not_loaded).

switch(X) -> erlang:yield(), X.

%% Each version of the module runs for 10 ms. It is then purged, and the next one may get its addresses.
reload(Generation) ->
    Name = lists:flatten(io_lib:format("made~6..0b", [Generation])),
    Text = ["-module(made).", "-export([run/1]).", ["run(X) -> ", Name, "(5000, X) + 1."],
            [Name, "(0, X) -> X; ", Name, "(N, X) -> ", Name, "(N - 1, (X * 31 + N) band 65535)."]],
    Forms = [element(2, erl_parse:parse_form(element(2, erl_scan:string(lists:flatten(Form))))) || Form <- Text],
    {ok, made, Code} = compile:forms(Forms),
    code:purge(made),
    {module, made} = code:load_binary(made, "made.erl", Code),
    End = erlang:monotonic_time(millisecond) + 10,
    case Generation rem 2 of 0 -> even(End); 1 -> odd(End) end,
    Generation + 1.

even(End) -> made:run(1), erlang:monotonic_time(millisecond) < End andalso even(End).
odd(End) -> made:run(2), erlang:monotonic_time(millisecond) < End andalso odd(End).
