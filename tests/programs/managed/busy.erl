%% A client that calls a gen_statem in a loop. `main SECONDS` spends the server's time in hot/2 under
%% caller/1, and `mix SECONDS ROUNDS` shares it among four functions, of which parse/2 runs ROUNDS.
-module(busy).
-behaviour(gen_statem).
-export([main/1, mix/1, init/1, callback_mode/0, serving/3]).

-spec main([string()]) -> no_return().
main([Seconds]) -> run(Seconds, hot).

-spec mix([string()]) -> no_return().
mix([Seconds, Rounds]) -> run(Seconds, {mix, list_to_integer(Rounds)}).

run(Seconds, Request) ->
    {ok, Server} = gen_statem:start(?MODULE, [], []),
    io:format("ready~n"),
    call(Server, Request, erlang:monotonic_time(millisecond) + 1000 * list_to_integer(Seconds)),
    halt().

call(Server, Request, End) ->
    gen_statem:call(Server, Request),
    erlang:monotonic_time(millisecond) < End andalso call(Server, Request, End).

-spec init([]) -> {ok, serving, integer()}.
init([]) -> {ok, serving, 1}.

-spec callback_mode() -> state_functions.
callback_mode() -> state_functions.

-spec serving({call, gen_statem:from()}, hot | {mix, integer()}, integer()) -> tuple().
serving({call, From}, hot, X) -> {keep_state, caller(X), {reply, From, ok}};
serving({call, From}, {mix, Rounds}, X) ->
    {keep_state, store(5000, render(5000, check(5000, parse(Rounds, X)))), {reply, From, ok}}.

caller(X) -> hot(25000, X) + 1.

%% A frame pointer skips the caller while a function makes or leaves its frame, as this one does in each round.
%% The rounds are long, so that few samples land there on any CPU.
-define(STEP(X), (((X) * 31 + N) band 65535)).
hot(0, X) -> X;
hot(N, X) -> hot(N - 1, ?STEP(?STEP(?STEP(?STEP(?STEP(?STEP(?STEP(?STEP(X))))))))).

-define(LOOP(Name), Name(0, X) -> X; Name(N, X) -> Name(N - 1, (X * 31 + N) band 65535)).
?LOOP(parse).
?LOOP(check).
?LOOP(render).
?LOOP(store).
