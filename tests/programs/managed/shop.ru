# A Sinatra application, which the tests serve with puma.
require "sinatra/base"

class Shop < Sinatra::Base
  set :views, Dir.pwd

  get "/items/:count" do |count|
    erb :shop, locals: { items: Array.new(count.to_i) { |n| ["item #{n}", n * 7 % 100] }.sort }
  end
end

run Shop
